#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "agent/gpu/gpu.h"
#include "agent/memory/arena.h"
#include "peer.pb.h"

namespace weightsync::transport {

struct ByteRange {
  int64_t offset;
  int64_t bytes;
};

// The bytes of one batch, which travel beside its message. Each holder of a copy keeps them from being
// reused.
struct Payload {
  bool empty() const { return host_bytes == 0 && ranges.empty(); }

  Bytes host;  // Frames.
  int64_t host_bytes = 0;
  DeviceBuffer device;  // Whole pieces on a GPU.
  // The parts of `device` that a link moves. The rest may hold another sync's weights.
  std::vector<ByteRange> ranges;
};

// They lie inside the payload, whatever the delivery says. One that a wrong size has cut fails CheckFrame.
inline std::vector<std::string_view> FramesOf(const pb::Delivery& delivery, const Payload& payload) {
  std::string_view rest(reinterpret_cast<const char*>(payload.host.get()), payload.host_bytes);
  rest.remove_prefix(std::min<size_t>(delivery.offset(), rest.size()));
  std::vector<std::string_view> frames;
  frames.reserve(delivery.sizes_size());
  for (const uint32_t size : delivery.sizes())
    rest.remove_prefix(frames.emplace_back(rest.substr(0, size)).size());
  return frames;
}

inline int64_t FrameBytes(const pb::Delivery& delivery) {
  int64_t bytes = 0;
  for (const uint32_t size : delivery.sizes()) bytes += size;
  return bytes;
}

}  // namespace weightsync::transport

namespace weightsync {
using transport::Payload;
}  // namespace weightsync
