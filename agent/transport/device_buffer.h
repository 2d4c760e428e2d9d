#pragma once

#include <vector>

#include "agent/transport/payload.h"

// Where a batch's bytes lie in device memory.
namespace weightsync::transport {

// The parts of its buffer that a batch uses. The rest may hold another sync's weights, and is never sent.
// Fails unless they lie in order within the first `capacity` bytes.
absl::StatusOr<std::vector<ByteRange>> UsedRanges(const pb::PieceBatch& batch, int64_t capacity);

// Fails unless `on_device` is a piece of that extent, within the buffer.
absl::StatusOr<ConstView> DevicePieceView(const pb::DevicePiece& on_device, const Dims& extent,
                                          const DeviceBuffer& buffer);

View BytesIn(const DeviceBuffer& buffer, const ByteRange& range);

}  // namespace weightsync::transport
