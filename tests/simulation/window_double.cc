// Linked in place of the host window, whose megabytes take longer to map than a schedule takes to run.

#include "tests/simulation/window_double.h"

#include <map>

#include "agent/window/window.h"

namespace weightsync {
namespace simulation {
namespace {

std::map<int, std::shared_ptr<Slots>> open_windows;

class WindowDouble final : public Window {
 public:
  explicit WindowDouble(Grant grant)
      : grant_(std::move(grant)), descriptor_(open_windows.empty() ? 0 : open_windows.rbegin()->first + 1) {
    open_windows[descriptor_] = memory_;
  }
  // As with the real one, a rank that still maps it reads zeros.
  ~WindowDouble() override {
    *memory_ = {};
    open_windows.erase(descriptor_);
  }

  int descriptor() const override { return descriptor_; }
  int64_t bytes() const override { return sizeof(Slots); }
  int slots() const override { return Slots::kCount; }
  int64_t slot_bytes() const override { return Slots::kBytes; }
  std::byte* Slot(int index) const override { return memory_->slots.at(index).data(); }
  Gpu* gpu() const override { return nullptr; }

 private:
  const Grant grant_;
  const int descriptor_;
  const std::shared_ptr<Slots> memory_ = std::make_shared<Slots>();
};

}  // namespace

std::shared_ptr<Slots> Slots::Map(int descriptor) { return open_windows.at(descriptor); }

}  // namespace simulation

absl::StatusOr<std::unique_ptr<Window>> CreateHostWindow(const Account& account, const std::string& owner,
                                                         int, bool) {
  absl::StatusOr<Grant> grant = account.Acquire(Tag::kWindow, owner, sizeof(simulation::Slots));
  if (!grant.ok()) return grant.status();
  return std::make_unique<simulation::WindowDouble>(*std::move(grant));
}

}  // namespace weightsync
