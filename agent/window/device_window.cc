#include "agent/window/window.h"
#include "common/descriptor.h"
#include "common/status.h"

namespace weightsync {
namespace {

// The usual granularity, and more than a block.
constexpr int64_t kLeastDeviceSlot = 2 << 20;

class DeviceWindow final : public Window {
 public:
  DeviceWindow(std::shared_ptr<Gpu> gpu, std::shared_ptr<DeviceMemory> memory, Descriptor file, int slots,
               int64_t slot_bytes)
      : gpu_(std::move(gpu)),
        memory_(std::move(memory)),
        file_(std::move(file)),
        slots_(slots),
        slot_bytes_(slot_bytes) {}

  int descriptor() const override { return file_.get(); }
  int64_t bytes() const override { return memory_->bytes(); }
  int slots() const override { return slots_; }
  int64_t slot_bytes() const override { return slot_bytes_; }
  std::byte* Slot(int index) const override { return memory_->data() + index * slot_bytes_; }
  Gpu* gpu() const override { return gpu_.get(); }

 private:
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<DeviceMemory> memory_;
  Descriptor file_;
  int slots_;
  int64_t slot_bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Window>> CreateDeviceWindow(const std::shared_ptr<Gpu>& gpu, int slots) {
  RETURN_IF_ERROR(gpu->support().windows);
  for (int64_t slot_bytes = gpu->unit_bytes();; slot_bytes = RoundUp(slot_bytes / 4, kLeastDeviceSlot)) {
    // It is zeroed, because the driver may hand out memory that holds another sync's weights.
    absl::StatusOr<std::shared_ptr<DeviceMemory>> memory =
        AllocateZeros(gpu->device(), DeviceTag::kWindow, slots * slot_bytes);
    if (!memory.ok() && slot_bytes > kLeastDeviceSlot) continue;
    RETURN_IF_ERROR(memory.status());
    ASSIGN_OR_RETURN(Descriptor file, (*memory)->Export());
    return std::make_unique<DeviceWindow>(gpu, *std::move(memory), std::move(file), slots, slot_bytes);
  }
}

}  // namespace weightsync
