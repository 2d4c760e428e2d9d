#include "agent/sync/publication.h"

#include <algorithm>

namespace weightsync {

absl::Status Publication::CheckOpen() const {
  return writable == attempt.version ? absl::OkStatus()
                                     : Unavailable("version ", attempt.version, " was aborted.");
}

absl::StatusOr<Step> Publication::StepFor(list::Op op, const StoredBlock& block, const Box& box,
                                          uint64_t salt) const {
  absl::StatusOr<Region> region = port.RegionOf(block.shard, box, &block.dtype);
  if (!region.ok()) return region.status();
  absl::StatusOr<Step> step(absl::in_place);
  step->op = op;
  step->region = *std::move(region);
  step->keys = {box.offset, salt};
  step->screened = screen.on();
  return step;
}

// Too little room costs a second pass over the block, and too much makes batches small.
int64_t Publication::RoomFor(const StoredBlock& block, int64_t elements) const {
  constexpr double kLeastShare = 1.0 / 32;
  constexpr double kGrowth = 1.5;
  constexpr int64_t kSpread = 32;
  const double share =
      std::max(kLeastShare, kGrowth * block.copies->changed_share.load(std::memory_order_relaxed));
  return std::min({static_cast<int64_t>(share * static_cast<double>(elements)) + kSpread,
                   MostChangesEver(elements),
                   Batch::MostChanges(port.pump->window().slot_bytes(), block.dtype.width)});
}

absl::Status Publication::Rubbish(const StoredBlock& block, const char* fault) const {
  return CheckError(
      port.name, " sent ", fault, " for ", port.layout->shards[block.shard].name, ToString(block.box),
      ". Its executor is faulty, or its weights changed inside publish. The version was not committed.");
}

bool Publication::AddDelta(const FrameHeader& header, const std::string& frame) {
  const absl::Status added = holdings.deltas.Add(attempt.version, header, frame);
  if (added.ok()) {
    wire_bytes += std::ssize(frame);
    return true;
  }
  absl::MutexLock lock(&mutex);
  refusal.Update(added);
  return false;
}

}  // namespace weightsync
