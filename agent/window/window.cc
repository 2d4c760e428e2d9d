#include "agent/window/window.h"

#include <algorithm>

#include "agent/memory/arena.h"
#include "agent/plan/piece.h"
#include "common/descriptor.h"
#include "common/status.h"

namespace weightsync::window {
namespace {

// More slots than CPUs to work on them only push one another out of cache.
constexpr int kLeastSlots = 2;
constexpr int kMostSlots = 4;
// Two blocks, with their list. Much larger slots fall out of cache between the rank and the agent.
constexpr int64_t kSlotBytes = 2 * kBlockBytes + kBlockBytes / 4;
constexpr int64_t kGpuSlotBytes = 16 * kBlockBytes + kBlockBytes / 4;
constexpr int64_t kSlotUnit = 4096;
// A full-sized window may take this fraction of a sync's limit.
constexpr int64_t kShareOfLimit = 8;

// The usual granularity, and more than a block.
constexpr int64_t kLeastDeviceSlot = 2 << 20;

std::vector<std::byte*> CutSlots(std::byte* data, int count, int64_t slot_bytes) {
  std::vector<std::byte*> slots(count);
  for (int i = 0; i < count; ++i) slots[i] = data + i * slot_bytes;
  return slots;
}

}  // namespace

int64_t HostWindowBytes(int cpus) { return std::clamp(cpus, kLeastSlots, kMostSlots) * kSlotBytes; }

absl::StatusOr<std::unique_ptr<Window>> CreateHostWindow(const Account& account, const std::string& owner,
                                                         int cpus, bool for_gpu) {
  const int wanted = std::clamp(cpus, kLeastSlots, kMostSlots);
  // The smallest window is better than evicting for a larger one.
  const int64_t share = std::min(account.ledger.Limit(account.sync) / kShareOfLimit,
                                 account.ledger.Headroom(account.sync, Tag::kWindow) / 2);
  // It grows smoothly with the limit. A step would leave less room under a slightly larger one.
  const int64_t bytes =
      std::clamp(share, kLeastSlots * kSlotBytes / 2, wanted * (for_gpu ? kGpuSlotBytes : kSlotBytes));
  const int slots = static_cast<int>(std::clamp<int64_t>(bytes / kSlotBytes, kLeastSlots, wanted));
  const int64_t slot_bytes = bytes / slots / kSlotUnit * kSlotUnit;
  ASSIGN_OR_RETURN(const Bytes arena, memory::MapArena(account, Tag::kWindow, owner, slots * slot_bytes,
                                                       memory::Sharing::kWritable));
  const memory::SharedArena& shared = *memory::SharedArenaOf(arena);
  return std::make_unique<Window>(arena, shared.file.get(), shared.bytes,
                                  CutSlots(arena.get(), slots, slot_bytes), slot_bytes);
}

absl::StatusOr<std::unique_ptr<Window>> CreateDeviceWindow(const std::shared_ptr<Gpu>& gpu, int slots) {
  RETURN_IF_ERROR(gpu->support().windows);
  for (int64_t slot_bytes = gpu->unit_bytes();;
       slot_bytes = memory::RoundUp(slot_bytes / 4, kLeastDeviceSlot)) {
    // It is zeroed, because the driver may hand out memory that holds another sync's weights.
    const absl::StatusOr<DeviceBuffer> memory =
        device::AllocateZeros(gpu->device(), device::DeviceTag::kWindow, slots * slot_bytes);
    if (!memory.ok() && slot_bytes > kLeastDeviceSlot) continue;
    RETURN_IF_ERROR(memory.status());
    ASSIGN_OR_RETURN(Descriptor file, (*memory)->Export());
    const auto owner = std::make_shared<std::pair<DeviceBuffer, Descriptor>>(*memory, std::move(file));
    return std::make_unique<Window>(owner, owner->second.get(), (*memory)->bytes(),
                                    CutSlots((*memory)->data(), slots, slot_bytes), slot_bytes, gpu);
  }
}

}  // namespace weightsync::window
