#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>

#include "agent/plan/piece.h"
#include "agent/window/window.h"
#include "common/descriptor.h"
#include "common/status.h"

namespace weightsync {
namespace {

// More slots than CPUs to work on them only push one another out of cache.
constexpr int kLeastSlots = 2;
constexpr int kMostSlots = 4;
// Two blocks, with their marks or patches. Much larger slots fall out of cache between the rank and the
// agent.
constexpr int64_t kSlotBytes = 2 * kBlockBytes + kBlockBytes / 4;
// A full-sized window may take this fraction of a sync's limit.
constexpr int64_t kShareOfLimit = 8;

class HostWindow final : public Window {
 public:
  HostWindow(Grant grant, Descriptor file, void* data, int slots, int64_t slot_bytes)
      : grant_(std::move(grant)),
        file_(std::move(file)),
        data_(data),
        slots_(slots),
        slot_bytes_(slot_bytes) {}

  ~HostWindow() override {
    munmap(data_, slots_ * slot_bytes_);
    // A rank that still maps the window must not keep pages that the ledger no longer counts.
    fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, slots_ * slot_bytes_);
  }

  int descriptor() const override { return file_.get(); }
  int64_t bytes() const override { return slots_ * slot_bytes_; }
  Gpu* gpu() const override { return nullptr; }
  int slots() const override { return slots_; }
  int64_t slot_bytes() const override { return slot_bytes_; }
  std::byte* Slot(int index) const override { return static_cast<std::byte*>(data_) + index * slot_bytes_; }

 private:
  Grant grant_;
  Descriptor file_;
  void* data_;
  int slots_;
  int64_t slot_bytes_;
};

}  // namespace

int64_t HostWindowBytes(int cpus) { return std::clamp(cpus, kLeastSlots, kMostSlots) * kSlotBytes; }

absl::StatusOr<std::unique_ptr<Window>> CreateHostWindow(const Account& account, const std::string& owner,
                                                         int cpus) {
  const int wanted = std::clamp(cpus, kLeastSlots, kMostSlots);
  // The smallest window is better than evicting for a larger one.
  const int64_t share = std::min(account.ledger.Limit(account.sync) / kShareOfLimit,
                                 account.ledger.Headroom(account.sync, Tag::kWindow) / 2);
  const int64_t slot_bytes = share >= wanted * kSlotBytes ? kSlotBytes : kSlotBytes / 2;
  const int slots = static_cast<int>(std::clamp<int64_t>(share / slot_bytes, kLeastSlots, wanted));
  const int64_t bytes = slots * slot_bytes;
  absl::StatusOr<Grant> grant = account.Acquire(Tag::kWindow, owner, bytes);
  if (!grant.ok()) return grant.status();

  // The agent touches the pages first, so that its cgroup pays for them. The seals stop a rank from
  // shrinking the file, which would kill the agent with SIGBUS.
  Descriptor file(memfd_create("weightsync-window", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  void* data = MAP_FAILED;
  if (file.valid() && fallocate(file.get(), 0, 0, bytes) == 0 &&
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
  }
  if (data == MAP_FAILED) return Unavailable("cannot make a window for ", owner, ": ", ErrnoText(errno), ".");
  return std::make_unique<HostWindow>(*std::move(grant), std::move(file), data, slots, slot_bytes);
}

}  // namespace weightsync
