#include "agent/gpu/gpu.h"

#include <algorithm>

#include "common/status.h"

namespace weightsync::gpu {

constexpr int64_t kLeastUnit = 2 << 20;
constexpr int64_t kLargestUnit = 32 << 20;
constexpr int64_t kUnitsInLimit = 32;

absl::StatusOr<std::shared_ptr<Gpu>> Gpu::Open(const std::string& uuid, const GpuLimits& limits,
                                               GpuSupport support) {
  ASSIGN_OR_RETURN(std::shared_ptr<Device> device, device::OpenDevice(uuid, limits.memory));
  std::shared_ptr<Gpu> gpu(new Gpu(std::move(device), limits.links, std::move(support)));
  ASSIGN_OR_RETURN(gpu->kernels_, CreateDeviceKernels(gpu->device()));
  ASSIGN_OR_RETURN(gpu->zeros_, AllocateZeros(gpu->device(), device::DeviceTag::kScratch, kLeastUnit));
  ASSIGN_OR_RETURN(gpu->slots_,
                   gpu->device().Allocate(device::DeviceTag::kScratch, limits.links * kWarmUpBytes));
  return gpu;
}

int64_t Gpu::unit_bytes() const {
  return std::clamp(device_->limit() / kUnitsInLimit / kLeastUnit * kLeastUnit, kLeastUnit, kLargestUnit);
}

absl::StatusOr<DeviceBuffer> Gpu::TakeBuffer(Use use) {
  // Half the limit is left for windows and scratch.
  const int64_t most = device_->limit() / 2 / unit_bytes() - 2 * static_cast<int>(use);
  DeviceBuffer buffer;
  {
    absl::MutexLock lock(&mutex_);
    if (in_use_ >= most)
      return BudgetError("all the buffers that --device-memory-limit allows on ", uuid(), " were in use.");
    ++in_use_;
    if (!idle_.empty()) {
      buffer = std::move(idle_.back());
      idle_.pop_back();
    }
  }
  if (buffer == nullptr) {
    // With no lock: the driver may wait for an NCCL kernel, whose peer waits for a turn on this GPU.
    absl::StatusOr<DeviceBuffer> made = device_->Allocate(device::DeviceTag::kBuffer, unit_bytes());
    if (!made.ok()) {
      absl::MutexLock lock(&mutex_);
      --in_use_;
      return made.status();
    }
    buffer = *std::move(made);
  }
  return DeviceBuffer(buffer.get(), [self = shared_from_this(), buffer](device::DeviceMemory*) {
    absl::MutexLock release(&self->mutex_);
    self->idle_.push_back(buffer);
    --self->in_use_;
  });
}

std::shared_ptr<const void> Gpu::TakeTurn(Use use, Time deadline) {
  absl::MutexLock lock(&mutex_);
  bool& taken = turns_[use == Use::kSend ? 0 : 1];
  if (!AwaitUntil(mutex_, deadline, [&taken] { return !taken; })) return nullptr;
  taken = true;
  return {&taken, [self = shared_from_this()](bool* turn) {
            absl::MutexLock release(&self->mutex_);
            *turn = false;
          }};
}

absl::StatusOr<std::shared_ptr<const Gpu::LinkSlot>> Gpu::TakeLinkSlot() {
  RETURN_IF_ERROR(support_.nccl);
  RETURN_IF_ERROR(device_->status());
  absl::MutexLock lock(&mutex_);
  const int64_t index = std::find(slots_taken_.begin(), slots_taken_.end(), false) - slots_taken_.begin();
  if (index == std::ssize(slots_taken_))
    return Unavailable(uuid(), " has all the ", index, " links that --nccl-links allows.");
  slots_taken_[index] = true;
  const auto slot = std::make_shared<LinkSlot>(LinkSlot{slots_, index * kWarmUpBytes});
  return std::shared_ptr<const LinkSlot>(slot.get(),
                                         [self = shared_from_this(), slot, index](const LinkSlot*) {
                                           absl::MutexLock release(&self->mutex_);
                                           self->slots_taken_[index] = false;
                                         });
}

void Gpu::Pin(const Bytes& arena) {
  const absl::Status pinned = memory::PinArena(arena, *device_);
  absl::MutexLock lock(&mutex_);
  unpinned_ = pinned;
}

}  // namespace weightsync::gpu
