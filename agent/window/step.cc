#include "agent/window/step.h"

#include <algorithm>

#include "agent/kernels/marks.h"
#include "agent/kernels/runs.h"
#include "common/status.h"

namespace weightsync {
namespace {

// Whether `next` is the rows that follow those of `last`, in the shard and in the slot.
bool Continues(const ListedCopy& last, const ListedCopy& next) {
  const Box& a = last.region.box;
  const Box& b = next.region.box;
  return last.op == next.op && last.region.shard == next.region.shard &&
         last.region.dtype == next.region.dtype && last.offset + last.region.bytes() == next.offset &&
         a.offset[0] + a.extent[0] == b.offset[0] &&
         std::equal(a.offset.begin() + 1, a.offset.end(), b.offset.begin() + 1, b.offset.end()) &&
         std::equal(a.extent.begin() + 1, a.extent.end(), b.extent.begin() + 1, b.extent.end());
}

// Makes one copy of two that are dense and lie end to end, on both sides.
bool Extend(Move& last, const Move& next) {
  const auto dense = [](const Move& move) { return RunCursor(move.to.AsConst(), move.from).axes().empty(); };
  const int64_t bytes = last.to.bytes();
  if (next.to.data != last.to.data + bytes || next.from.data != last.from.data + bytes || !dense(last) ||
      !dense(next)) {
    return false;
  }
  const Dims extent = {bytes + next.to.bytes()};
  last = {View::Dense(last.to.data, 1, extent, last.to.device),
          ConstView::Dense(last.from.data, 1, extent, last.from.device)};
  return true;
}

struct Placed {
  const Step* step;
  View view;
};

absl::Status WorkOnPortable(std::span<const Placed> all, const Kernels& kernels) {
  std::vector<Move> moves;
  std::vector<Keyed> keyed;
  const void* allocation = nullptr;
  for (const auto& [step, view] : all) {
    if (step->keys) keyed.push_back({view.AsConst(), step->keys->origin, step->keys->salt});
    const ConstView& twin = step->twin;
    if (twin.data == nullptr) continue;
    const Move move =
        step->fills()
            ? Move{{const_cast<std::byte*>(twin.data), twin.width, twin.extent, twin.strides, twin.device},
                   view.AsConst()}
            : Move{view, twin};
    // One copy must not span two allocations, even if they are neighbours.
    const bool same =
        std::exchange(allocation, step->owner.get()) == step->owner.get() && allocation != nullptr;
    if (!same || !Extend(moves.back(), move)) moves.push_back(move);
  }
  kernels.CopyAll(moves);
  const std::vector<uint64_t> fingerprints = kernels.FingerprintAll(keyed);
  auto next = fingerprints.begin();
  for (const auto& [step, view] : all) {
    RETURN_IF_ERROR(kernels.status());
    const uint64_t fingerprint = step->keys ? *next++ : 0;
    if (step->use != nullptr) RETURN_IF_ERROR(step->use({view.AsConst(), kernels, fingerprint}));
  }
  return kernels.status();
}

}  // namespace

Step Step::Read(Region region, std::optional<Keys> keys, Use use) {
  return {.op = pb::Batch::FILL, .region = std::move(region), .keys = std::move(keys), .use = std::move(use)};
}

Step Step::Copy(pb::Batch::Op op, Region region, const ConstView& twin, std::shared_ptr<const void> owner) {
  return {.op = op, .region = std::move(region), .twin = twin, .owner = std::move(owner), .brief = true};
}

int64_t Step::bytes() const {
  const bool sparse = op == pb::Batch::PATCH || op == pb::Batch::SET;
  const int64_t marks = op == pb::Batch::FILL_MARKED ? MarkBytes(region.box.elements()) : 0;
  return RoundUp(sparse ? count * (8 + region.dtype.width) : region.bytes(), kAlignment) +
         RoundUp(marks, kAlignment);
}

Seating::Seat Seating::Next(const Step& step) {
  const bool on_device = has_device_ && step.portable();
  int64_t& end = on_device ? device_end_ : step.fills() ? fills_end_ : writes_end_;
  const int64_t offset = on_device || step.fills() ? end : std::max(end, fills_end_ + kAlignment);
  end = offset + step.bytes();
  return {on_device, offset, end};
}

std::vector<ListedCopy> ListCopies(std::span<const Step> steps, bool has_device) {
  std::vector<ListedCopy> copies;
  copies.reserve(steps.size());
  Seating seating(has_device);
  for (const Step& step : steps) {
    const Seating::Seat seat = seating.Next(step);
    const pb::Batch::Op device_op = step.fills() ? pb::Batch::DEVICE_FILL : pb::Batch::DEVICE_DRAIN;
    ListedCopy copy{seat.on_device ? device_op : step.op, step.region, seat.offset, step.count};
    const bool plain = step.op == pb::Batch::FILL || step.op == pb::Batch::DRAIN;
    if (plain && !copies.empty() && Continues(copies.back(), copy)) {
      copies.back().region.box.extent[0] += step.region.box.extent[0];
    } else {
      copies.push_back(std::move(copy));
    }
  }
  return copies;
}

absl::Status WorkOn(std::span<const Step> steps, bool fills, int index, const Window& host,
                    const Window* device) {
  std::vector<Placed> on_device;
  Seating seating(device != nullptr);
  for (const Step& step : steps) {
    const Seating::Seat seat = seating.Next(step);
    if (step.fills() != fills) continue;
    const Window& window = seat.on_device ? *device : host;
    std::byte* const data = window.Slot(index) + seat.offset;
    if (!step.portable()) {
      RETURN_IF_ERROR(step.work(data));
      continue;
    }
    Placed placed{&step, View::Dense(data, step.region.dtype.width, step.region.box.extent, window.device())};
    if (seat.on_device) {
      on_device.push_back(std::move(placed));
    } else {  // At once, while it is in cache.
      RETURN_IF_ERROR(WorkOnPortable({&placed, 1}, host.kernels()));
    }
  }
  return on_device.empty() ? absl::OkStatus() : WorkOnPortable(on_device, device->kernels());
}

}  // namespace weightsync
