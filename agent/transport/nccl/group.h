#pragma once

#include <span>
#include <vector>

#include "agent/device/nccl.h"
#include "agent/transport/link.h"
#include "nccl.pb.h"

namespace weightsync::transport::nccl {

inline constexpr int kSenderRank = 0;
inline constexpr int kReceiverRank = 1;

// A piece of a move that fits in one device buffer: all its device ranges, or a stretch of its host bytes.
struct Part {
  pb::NcclPost::Part Describe() const;
  bool Matches(const pb::NcclPost::Part& other) const;

  DeviceBuffer device;  // Null for host bytes.
  std::vector<ByteRange> ranges;
  bool ends_move = false;
};

// Both ends cut a move alike, whatever the size of their buffers. There is at least one part.
absl::StatusOr<std::vector<Part>> CutIntoParts(const Payload& payload);

// The parts that one end posts to NCCL together, with the device buffers that they are in. Bytes that are on
// the host, or on another GPU, pass through staging buffers. It holds no host bytes. Its maker has the GPU's
// turn.
class Group {
 public:
  Group(Gpu& gpu, Link::End end) : gpu_(gpu), sends_(end == Link::End::kSender) {}

  // False if there is no buffer to stage it in, which is an error for the first part.
  absl::StatusOr<bool> Add(const Part& part);
  // Copies host bytes into the staging buffers at the sender, and out of them at the receiver. `hosts` has
  // those of each part's move.
  absl::Status CopyHostBytes(std::span<const Bytes> hosts) const;

  size_t parts() const { return parts_; }
  std::span<const device::Communicator::Transfer> transfers() const { return transfers_; }

 private:
  struct HostCopy {
    size_t part;
    ByteRange on_host;
    std::byte* staged;
  };

  // Null if there is no buffer to spare.
  absl::StatusOr<std::byte*> Reserve(int64_t bytes);
  View OnGpu(std::byte* data, int64_t bytes) const { return View::Dense(data, 1, {bytes}, &gpu_.device()); }

  Gpu& gpu_;
  const bool sends_;
  size_t parts_ = 0;
  std::vector<device::Communicator::Transfer> transfers_;
  std::vector<HostCopy> host_copies_;
  std::vector<DeviceBuffer> held_;
  std::vector<DeviceBuffer> staging_;
  int64_t staged_bytes_ = 0;  // In the last staging buffer.
};

}  // namespace weightsync::transport::nccl
