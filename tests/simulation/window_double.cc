// Linked in place of the host window, whose megabytes take longer to map than a schedule takes to run.

#include "tests/simulation/window_double.h"

#include <map>

#include "agent/window/window.h"

namespace weightsync {
namespace simulation {
namespace {

std::map<int, std::shared_ptr<Slots>> open_windows;

class WindowDouble {
 public:
  explicit WindowDouble(Grant grant)
      : grant_(std::move(grant)), descriptor_(open_windows.empty() ? 0 : open_windows.rbegin()->first + 1) {
    open_windows[descriptor_] = memory_;
  }
  // As with the real one, a rank that still maps it reads zeros.
  ~WindowDouble() {
    *memory_ = {};
    open_windows.erase(descriptor_);
  }

  static std::unique_ptr<window::Window> Create(Grant grant) {
    const auto owner = std::make_shared<WindowDouble>(std::move(grant));
    std::vector<std::byte*> slots;
    for (auto& slot : owner->memory_->slots) slots.push_back(slot.data());
    return std::make_unique<window::Window>(owner, owner->descriptor_, sizeof(Slots), slots, Slots::kBytes);
  }

 private:
  const Grant grant_;
  const int descriptor_;
  const std::shared_ptr<Slots> memory_ = std::make_shared<Slots>();
};

}  // namespace

std::shared_ptr<Slots> Slots::Map(int descriptor) { return open_windows.at(descriptor); }

}  // namespace simulation

absl::StatusOr<std::unique_ptr<window::Window>> window::CreateHostWindow(const Account& account,
                                                                         const std::string& owner, int,
                                                                         bool) {
  absl::StatusOr<Grant> grant = account.Acquire(Tag::kWindow, owner, sizeof(simulation::Slots));
  if (!grant.ok()) return grant.status();
  return simulation::WindowDouble::Create(*std::move(grant));
}

}  // namespace weightsync
