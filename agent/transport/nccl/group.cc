#include "agent/transport/nccl/group.h"

#include <algorithm>

#include "agent/transport/device_buffer.h"
#include "common/status.h"

namespace weightsync::transport::nccl {

// No GPU's buffers are smaller.
constexpr int64_t kHostPartBytes = 2 << 20;

pb::NcclPost::Part Part::Describe() const {
  pb::NcclPost::Part described;
  for (const ByteRange& range : ranges) described.add_sizes(range.bytes);
  described.set_on_host(device == nullptr);
  described.set_ends_move(ends_move);
  return described;
}

bool Part::Matches(const pb::NcclPost::Part& other) const {
  return other.on_host() == (device == nullptr) && other.ends_move() == ends_move &&
         std::ranges::equal(ranges, other.sizes(), {}, &ByteRange::bytes);
}

absl::StatusOr<std::vector<Part>> CutIntoParts(const Payload& payload) {
  const int64_t capacity = payload.device != nullptr ? payload.device->bytes() : 0;
  int64_t end = 0;
  for (const auto& [offset, bytes] : payload.ranges) {
    if (offset < end || bytes <= 0 || bytes > capacity - offset)
      return Unavailable("a move's ranges do not lie in order within its device buffer.");
    end = offset + bytes;
  }
  std::vector<Part> parts;
  if (!payload.ranges.empty()) parts.push_back({payload.device, payload.ranges});
  for (int64_t offset = 0; offset < payload.host_bytes; offset += kHostPartBytes)
    parts.push_back({nullptr, {{offset, std::min(kHostPartBytes, payload.host_bytes - offset)}}});
  if (parts.empty()) parts.emplace_back();
  parts.back().ends_move = true;
  return parts;
}

absl::StatusOr<std::byte*> Group::Reserve(int64_t bytes) {
  if (bytes > gpu_.unit_bytes())
    return Unavailable("a move is larger than the buffers of ", gpu_.uuid(), ".");
  if (staging_.empty() || bytes > staging_.back()->bytes() - staged_bytes_) {
    // Two buffers are kept for kSend, and a GPU has two turns. So every group gets its first at once, even
    // while moves that wait behind it hold all the others.
    absl::StatusOr<DeviceBuffer> buffer =
        gpu_.TakeBuffer(staging_.empty() ? Gpu::Use::kSend : Gpu::Use::kReceive);
    if (!buffer.ok()) return parts_ == 0 ? absl::StatusOr<std::byte*>(buffer.status()) : nullptr;
    staging_.push_back(*std::move(buffer));
    staged_bytes_ = 0;
  }
  std::byte* const room = staging_.back()->data() + staged_bytes_;
  staged_bytes_ += memory::RoundUp(bytes, memory::kAlignment);
  return room;
}

absl::StatusOr<bool> Group::Add(const Part& part) {
  if (part.ranges.empty()) {
    ++parts_;
    return true;
  }
  const int64_t first = part.ranges.front().offset;
  const ByteRange span{first, part.ranges.back().offset + part.ranges.back().bytes - first};
  std::byte* data = nullptr;  // Where `span` is on this GPU.
  if (part.device != nullptr && &part.device->device() == &gpu_.device()) {
    data = held_.emplace_back(part.device)->data() + span.offset;
  } else if (part.device != nullptr && !sends_) {
    return Unavailable("a buffer to receive in is not on ", gpu_.uuid(), ".");
  } else {
    ASSIGN_OR_RETURN(data, Reserve(span.bytes));
    if (data == nullptr) return false;
    if (part.device == nullptr) {
      host_copies_.push_back({parts_, span, data});
    } else {  // A trainer rank may be on another GPU than the link.
      part.device->ShareWith(gpu_.device());
      gpu_.kernels().Copy(OnGpu(data, span.bytes), BytesIn(part.device, span).AsConst());
      RETURN_IF_ERROR(gpu_.kernels().status());
    }
  }
  using Transfer = device::Communicator::Transfer;
  for (const auto& [offset, bytes] : part.ranges) {
    transfers_.push_back({sends_ ? Transfer::kSend : Transfer::kReceive, sends_ ? kReceiverRank : kSenderRank,
                          data + (offset - span.offset), bytes});
  }
  ++parts_;
  return true;
}

absl::Status Group::CopyHostBytes(std::span<const Bytes> hosts) const {
  std::vector<kernels::Move> moves;
  moves.reserve(host_copies_.size());
  for (const auto& [part, on_host, staged] : host_copies_) {
    const View host = View::Dense(hosts[part].get() + on_host.offset, 1, {on_host.bytes});
    const View device = OnGpu(staged, on_host.bytes);
    moves.push_back(sends_ ? kernels::Move{device, host.AsConst()} : kernels::Move{host, device.AsConst()});
  }
  gpu_.kernels().CopyAll(moves);
  return gpu_.kernels().status();
}

}  // namespace weightsync::transport::nccl
