#include "agent/publish/publication.h"

#include <algorithm>

namespace weightsync::publish {

absl::StatusOr<Step> Publication::StepFor(list::Op op, const StoredBlock& block, const Box& box,
                                          uint64_t salt) const {
  absl::StatusOr<Step> step(absl::in_place);
  ASSIGN_OR_RETURN(step->region, memory.RegionOf(block.shard, box, &block.dtype));
  step->op = op;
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
                   window::Batch::MostChanges(memory.pump->window().slot_bytes(), block.dtype.width)});
}

absl::Status Publication::BadAnswer(const StoredBlock& block, const char* fault) const {
  return CheckError(
      memory.name, " sent ", fault, " for ", memory.layout->shards[block.shard].name, ToString(block.box),
      ". Its executor is faulty, or its weights changed inside publish. The version was not committed.");
}

bool Publication::AddDelta(const delta::FrameHeader& header, const std::string& frame) {
  const absl::Status added = store.deltas().Add(attempt.version, header, frame);
  if (added.ok()) {
    wire_bytes += std::ssize(frame);
    return true;
  }
  absl::MutexLock lock(&mutex);
  refusal.Update(added);
  return false;
}

}  // namespace weightsync::publish
