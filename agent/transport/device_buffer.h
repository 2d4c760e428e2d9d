#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "agent/gpu/gpu.h"
#include "peer.pb.h"

// Where a batch's bytes lie in device memory.
namespace weightsync::transport {

struct ByteRange {
  int64_t offset;
  int64_t bytes;
};

// The parts of its buffer that a batch uses. The rest may hold another sync's weights, and is never sent.
// Fails unless they lie in order within the first `capacity` bytes.
absl::StatusOr<std::vector<ByteRange>> UsedRanges(const pb::PieceBatch& batch, int64_t capacity);

// Fails unless `on_device` is a piece of that extent, within the buffer.
absl::StatusOr<ConstView> DevicePieceView(const pb::DevicePiece& on_device, const Dims& extent,
                                          const DeviceBuffer& buffer);

View BytesIn(const DeviceBuffer& buffer, const ByteRange& range);

// Walks a batch's frames, end to end, in runs that fit in a buffer of `capacity` bytes.
class FrameCursor {
 public:
  enum class Way { kToDevice, kToHost };

  FrameCursor(std::vector<std::string*> frames, int64_t capacity);

  // The size of the next run. Zero at the end.
  int64_t next_bytes() const { return std::min(capacity_, bytes_ - offset_); }
  // Copies the next run to or from the start of a buffer on `gpu`, and moves past it.
  absl::Status CopyNext(Way way, const DeviceBuffer& buffer, const Gpu& gpu);

 private:
  const std::vector<std::string*> frames_;
  const int64_t capacity_;
  int64_t bytes_ = 0;
  int64_t offset_ = 0;
};

std::vector<std::string*> FramesOf(pb::PieceBatch& batch);

}  // namespace weightsync::transport
