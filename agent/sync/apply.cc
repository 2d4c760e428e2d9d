#include "agent/sync/apply.h"

#include <algorithm>
#include <cstring>

#include "common/status.h"

namespace weightsync {
namespace {

absl::Status WritePatch(const Frame& frame, int64_t first, int64_t count, std::byte* slot) {
  thread_local Changes changes;
  RETURN_IF_ERROR(DecodeSparse(frame.header, frame.bytes, changes));
  // torch indexes with int64.
  std::copy_n(changes.positions.begin() + first, count, reinterpret_cast<int64_t*>(slot));
  std::memcpy(slot + count * sizeof(int64_t), changes.differences.data() + first * changes.width,
              count * changes.width);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRoute(const std::vector<Frame>& frames, const Piece& piece, int width,
                        std::optional<uint64_t> held, uint64_t target) {
  for (const Frame& frame : frames) {
    const FrameHeader& header = frame.header;
    if (header.label.piece != piece.id || header.width != width || header.elements != piece.box.elements()) {
      return CheckError("a frame is for another piece");
    }
    if (header.encoding != Encoding::kWhole && header.label.base != held) {
      return CheckError("a delta is for other bytes than the engine holds");
    }
    held = header.label.result;
  }
  return held == target ? absl::OkStatus() : CheckError("the frames lead to another version");
}

absl::Status AddWrite(Pass& pass, const Frame& frame, const Region& region, int64_t slot_bytes) {
  if (frame.header.encoding == Encoding::kWhole) {
    const Place from = frame.stowed.data != nullptr
                           ? frame.stowed
                           : Place{reinterpret_cast<const std::byte*>(WholePayload(frame.bytes).data())};
    return pass.Add(Step::Copy(
        pb::Batch::DRAIN, region,
        ConstView::Dense(from.data, region.dtype.width, region.box.extent, from.device), frame.owner));
  }
  const auto op = frame.header.encoding == Encoding::kValues ? pb::Batch::SET : pb::Batch::PATCH;
  const int64_t most = (slot_bytes - kAlignment) / (int64_t{sizeof(int64_t)} + region.dtype.width);
  for (int64_t first = 0; first < frame.header.count; first += most) {
    const int64_t count = std::min(most, frame.header.count - first);
    RETURN_IF_ERROR(pass.Add({op, region, count, [frame, first, count](std::byte* slot) {
                                return WritePatch(frame, first, count, slot);
                              }}));
  }
  return absl::OkStatus();
}

}  // namespace weightsync
