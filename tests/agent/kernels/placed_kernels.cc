#include "tests/agent/kernels/placed_kernels.h"

namespace weightsync::kernels {
namespace {

constexpr int64_t kRoomBytes = 8 << 20;

int64_t SpanOf(const ConstView& view) {
  int64_t last = 0;
  for (size_t axis = 0; axis < view.extent.size(); ++axis)
    last += (view.extent[axis] - 1) * view.strides[axis];
  return (last + 1) * view.width;
}

class PlacedKernels final : public Kernels {
 public:
  PlacedKernels(std::shared_ptr<Gpu> gpu, const Placement& placement)
      : gpu_(std::move(gpu)), sites_{placement.first, placement.second} {}

  std::string name() const override { return kernels_.name(); }
  absl::Status status() const override { return kernels_.status(); }

  uint64_t Fingerprint(const ConstView& view, const Dims& origin, uint64_t salt) const override {
    return kernels_.Fingerprint(Put(0, view).AsConst(), origin, salt);
  }

  void Copy(const View& to, const ConstView& from) const override {
    const View placed = Put(0, to.AsConst());
    kernels_.Copy(placed, Put(1, from).AsConst());
    BringBack(to, placed);
  }

 private:
  View Put(int which, const ConstView& view) const {
    View placed{const_cast<std::byte*>(view.data), view.width, view.extent, view.strides};
    const Site site = sites_[which];
    if (site == Site::kHost) return placed;
    const device::DeviceMemory& room = *rooms_[which];
    placed.device = &gpu_->device();
    placed.data = room.data();
    if (site == Site::kEndOfAllocation) placed.data += room.bytes() - SpanOf(view);
    if (site == Site::kAlignedAsOnHost) placed.data += reinterpret_cast<uintptr_t>(view.data) % 16;
    stream_->Copy({placed.data, placed.device}, {view.data}, SpanOf(view));
    stream_->Finish().IgnoreError();
    return placed;
  }

  void BringBack(const View& view, const View& placed) const {
    if (placed.device == nullptr) return;
    stream_->Copy({view.data}, {placed.data, placed.device}, SpanOf(view.AsConst()));
    stream_->Finish().IgnoreError();
  }

  std::shared_ptr<device::DeviceMemory> NewRoom() const {
    return gpu_->device().Allocate(device::DeviceTag::kBuffer, kRoomBytes).value();
  }

  const std::shared_ptr<Gpu> gpu_;
  const Kernels& kernels_ = gpu_->kernels();
  const Site sites_[2];
  const std::shared_ptr<device::DeviceMemory> rooms_[2] = {NewRoom(), NewRoom()};
  const std::unique_ptr<device::Stream> stream_ = gpu_->device().NewStream().value();
};

}  // namespace

std::unique_ptr<Kernels> PlaceViews(std::shared_ptr<Gpu> gpu, const Placement& placement) {
  return std::make_unique<PlacedKernels>(std::move(gpu), placement);
}

}  // namespace weightsync::kernels
