#pragma once

#include "agent/plan/trainer_plan.h"
#include "peer.pb.h"

namespace weightsync {

// What the loader of each of a replica's ranks is given, and how.
struct LoaderPlan {
  Layout tensors;  // Whole, in the order of their names.
  pb::SinkPlan::Loading loading = pb::SinkPlan::ADAPTER;
};

// Whether the engine's loader fills the shard, so that no piece may be written to it.
inline bool IsLoaders(const TrainerPlan& trainer, const Shard& shard) {
  return shard.Is(pb::Shard::LOADED) && trainer.lora != Spec::Lora::kAdapter;
}

// Lists the trainer's tensors that no rank holds in place, or that some rank's loader fills. Fails with a
// LayoutError that goes on from the replica's name.
absl::StatusOr<LoaderPlan> PlanLoader(const TrainerPlan& trainer, const Layouts& layouts);

}  // namespace weightsync
