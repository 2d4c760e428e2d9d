#include "agent/update/write_steps.h"

#include <algorithm>
#include <cstring>

#include "common/status.h"

namespace weightsync::update {
namespace {

Step WholeStep(const Frame& frame, const window::Region& region) {
  const device::Place from =
      frame.on_device.data != nullptr
          ? frame.on_device
          : device::Place{reinterpret_cast<const std::byte*>(delta::WholePayload(frame.bytes).data())};
  return Step::With(list::Op::kWrite, region,
                    ConstView::Dense(from.data, region.dtype.width, region.box.extent, from.device),
                    frame.owner);
}

Step PatchStep(Frame& frame, const window::Region& region, int64_t first, int64_t count) {
  Step step{.op = frame.header.encoding == delta::Encoding::kValues ? list::Op::kSet : list::Op::kAdd,
            .region = region,
            .count = count};
  if (frame.decoded == nullptr || count < frame.header.count) {
    step.fill = [frame, first, count](std::byte* slot) { return LayPatch(frame, first, count, slot); };
    return step;
  }
  step.fill = [from = frame.decoded.get(),
               bytes = list::ChangesBytes(count, frame.header.width)](std::byte* slot) {
    std::memcpy(slot, from, bytes);
    return absl::OkStatus();
  };
  step.owner = std::move(frame.decoded);
  step.brief = true;
  return step;
}

}  // namespace

absl::Status LayPatch(const Frame& frame, int64_t first, int64_t count, std::byte* to) {
  thread_local kernels::Changes changes;
  RETURN_IF_ERROR(delta::DecodeSparse(frame.header, frame.bytes, changes));
  std::copy_n(changes.positions.begin() + first, count, reinterpret_cast<uint32_t*>(to));
  std::copy_n(changes.differences.begin() + first * changes.width, count * changes.width,
              to + list::ValuesAt(count));
  return absl::OkStatus();
}

absl::Status AddWrites(Pass& pass, std::vector<Frame> route, Step check, int64_t slot_bytes) {
  const auto add = [&](Step&& write, bool last) {
    if (last) write.TakeCheck(check);
    return pass.Add(std::move(write));
  };
  const int64_t most = window::Batch::MostChanges(slot_bytes, check.region.dtype.width);
  for (Frame& frame : route) {
    const bool last = &frame == &route.back();
    if (frame.header.encoding == delta::Encoding::kWhole) {
      RETURN_IF_ERROR(add(WholeStep(frame, check.region), last));
      continue;
    }
    const int64_t all = frame.header.count;
    for (int64_t first = 0; first < all; first += most)
      RETURN_IF_ERROR(add(PatchStep(frame, check.region, first, std::min(most, all - first)),
                          last && first + most >= all));
  }
  return check.keys ? pass.Add(std::move(check)) : absl::OkStatus();
}

}  // namespace weightsync::update
