#include <algorithm>

#include "agent/memory/arena.h"
#include "agent/plan/piece.h"
#include "agent/window/window.h"

namespace weightsync {
namespace {

// More slots than CPUs to work on them only push one another out of cache.
constexpr int kLeastSlots = 2;
constexpr int kMostSlots = 4;
// Two blocks, with their list. Much larger slots fall out of cache between the rank and the
// agent.
constexpr int64_t kSlotBytes = 2 * kBlockBytes + kBlockBytes / 4;
constexpr int64_t kGpuSlotBytes = 16 * kBlockBytes + kBlockBytes / 4;
// A full-sized window may take this fraction of a sync's limit.
constexpr int64_t kShareOfLimit = 8;

class HostWindow final : public Window {
 public:
  HostWindow(Bytes arena, int slots, int64_t slot_bytes)
      : arena_(std::move(arena)), slots_(slots), slot_bytes_(slot_bytes) {}

  int descriptor() const override { return SharedArenaOf(arena_)->file.get(); }
  int64_t bytes() const override { return SharedArenaOf(arena_)->bytes; }
  Gpu* gpu() const override { return nullptr; }
  int slots() const override { return slots_; }
  int64_t slot_bytes() const override { return slot_bytes_; }
  std::byte* Slot(int index) const override { return arena_.get() + index * slot_bytes_; }

 private:
  const Bytes arena_;
  const int slots_;
  const int64_t slot_bytes_;
};

}  // namespace

int64_t HostWindowBytes(int cpus) { return std::clamp(cpus, kLeastSlots, kMostSlots) * kSlotBytes; }

absl::StatusOr<std::unique_ptr<Window>> CreateHostWindow(const Account& account, const std::string& owner,
                                                         int cpus, bool for_gpu) {
  const int wanted = std::clamp(cpus, kLeastSlots, kMostSlots);
  // The smallest window is better than evicting for a larger one.
  const int64_t share = std::min(account.ledger.Limit(account.sync) / kShareOfLimit,
                                 account.ledger.Headroom(account.sync, Tag::kWindow) / 2);
  const int64_t slot_bytes = for_gpu && share >= wanted * kGpuSlotBytes ? kGpuSlotBytes
                             : share >= wanted * kSlotBytes             ? kSlotBytes
                                                                        : kSlotBytes / 2;
  const int slots = static_cast<int>(std::clamp<int64_t>(share / slot_bytes, kLeastSlots, wanted));
  absl::StatusOr<Bytes> arena =
      MapArena(account, Tag::kWindow, owner, slots * slot_bytes, Sharing::kWritable);
  if (!arena.ok()) return arena.status();
  return std::make_unique<HostWindow>(*std::move(arena), slots, slot_bytes);
}

}  // namespace weightsync
