#include "agent/transport/device_buffer.h"

#include "common/status.h"

namespace weightsync::transport {
namespace {

bool LiesWithin(const pb::DevicePiece& on_device, int64_t begin, int64_t end) {
  return on_device.offset() >= begin && on_device.bytes() > 0 &&
         on_device.bytes() <= end - on_device.offset();
}

absl::Status Misplaced() { return CheckError("a piece is not where its batch says."); }

}  // namespace

absl::StatusOr<std::vector<ByteRange>> UsedRanges(const pb::PieceBatch& batch, int64_t capacity) {
  std::vector<ByteRange> ranges;
  int64_t end = 0;
  for (const pb::Delivery& delivery : batch.deliveries()) {
    if (!delivery.has_on_device()) continue;
    const pb::DevicePiece& on_device = delivery.on_device();
    if (!LiesWithin(on_device, end, capacity)) return Misplaced();
    if (ranges.empty() || on_device.offset() > end) ranges.push_back({on_device.offset(), 0});
    ranges.back().bytes += on_device.bytes();
    end = on_device.offset() + on_device.bytes();
  }
  return ranges;
}

absl::StatusOr<ConstView> DevicePieceView(const pb::DevicePiece& on_device, const Dims& extent,
                                          const DeviceBuffer& buffer) {
  if (buffer == nullptr || !LiesWithin(on_device, 0, buffer->bytes())) return Misplaced();
  for (int width : {1, 2, 4, 8}) {
    if (on_device.bytes() == width * Product(extent))
      return ConstView::Dense(buffer->data() + on_device.offset(), width, extent, &buffer->device());
  }
  return Misplaced();
}

View BytesIn(const DeviceBuffer& buffer, const ByteRange& range) {
  return View::Dense(buffer->data() + range.offset, 1, {range.bytes}, &buffer->device());
}

}  // namespace weightsync::transport
