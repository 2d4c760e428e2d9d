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

absl::Status AddPatch(Pass& pass, Step&& step, Frame& frame, int64_t first, int64_t count) {
  step.op = frame.header.encoding == delta::Encoding::kValues ? list::Op::kSet : list::Op::kAdd;
  step.count = count;
  step.brief = frame.decoded != nullptr && count == frame.header.count;
  if (!step.brief) {
    step.fill = [frame, first, count](std::byte* slot) { return LayPatch(frame, first, count, slot); };
    return pass.Add(std::move(step));
  }
  step.fill = [from = frame.decoded.get(),
               bytes = list::ChangesBytes(count, frame.header.width)](std::byte* slot) {
    std::memcpy(slot, from, bytes);
    return absl::OkStatus();
  };
  step.owner = std::move(frame.decoded);
  return pass.Add(std::move(step));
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

absl::Status AddWrites(Pass& pass, std::vector<Frame> route, Step&& check, int64_t slot_bytes) {
  const int64_t most = window::Batch::MostChanges(slot_bytes, check.region.dtype.width);
  for (Frame& frame : route) {
    const bool last = &frame == &route.back();
    if (frame.header.encoding == delta::Encoding::kWhole) {
      Step write = WholeStep(frame, check.region);
      if (last) write.TakeCheck(check);
      RETURN_IF_ERROR(pass.Add(std::move(write)));
      continue;
    }
    const int64_t all = frame.header.count;
    for (int64_t first = 0; first < all; first += most) {
      // Making a second step for each piece would show in the pause of a model with many small tensors.
      if (last && first + most >= all) return AddPatch(pass, std::move(check), frame, first, all - first);
      RETURN_IF_ERROR(AddPatch(pass, {.region = check.region}, frame, first, std::min(most, all - first)));
    }
  }
  return check.keys ? pass.Add(std::move(check)) : absl::OkStatus();
}

}  // namespace weightsync::update
