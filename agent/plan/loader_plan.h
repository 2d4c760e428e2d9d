#pragma once

#include <span>

#include "agent/plan/counterparts.h"
#include "agent/plan/trainer_plan.h"
#include "peer.pb.h"

namespace weightsync::plan {

// What the loader of each of a replica's ranks is given, and how.
struct LoaderPlan {
  // The rank's slices, and then `tensors`.
  Layout InputOf(size_t rank) const {
    return rank < slices.size() ? Concatenate(slices[rank], tensors) : tensors;
  }

  std::vector<Layout> slices;  // By rank, in the order of their stages.
  Layout tensors;              // Whole, in the order of their names.
  pb::EnginePlan::Loading loading = pb::EnginePlan::ADAPTER;
  int64_t batch_bytes = 0;  // Of the largest batch, if they go in batches.
};

// Tensors that go to a loader together, and so have memory in the client at once.
struct LoaderBatch {
  uint32_t first;
  uint32_t end;
  int64_t bytes;
};
// A batch holds 1/32 of the bytes, but from 1 to 64 MiB, or one tensor or stage if that is larger. Slices and
// whole tensors share none.
std::vector<LoaderBatch> CutIntoBatches(std::span<const Shard> tensors);

// Whether the engine's loader fills the shard, so that no piece may be written to it.
inline bool IsLoaders(const TrainerPlan& trainer, const Shard& shard) {
  return shard.Is(pb::Shard::LOADED) && trainer.lora != Spec::Lora::kAdapter;
}

// Lists each rank's slices, and the trainer's tensors that no rank holds in place, or that some rank's loader
// fills. Fails with a LayoutError that goes on from the replica's name.
absl::StatusOr<LoaderPlan> PlanLoader(const Counterparts& counterparts, const Layouts& layouts);

}  // namespace weightsync::plan
