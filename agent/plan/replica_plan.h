#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "agent/plan/piece.h"
#include "agent/plan/trainer_plan.h"
#include "peer.pb.h"

namespace weightsync {

// How one replica gets the trainer's tensors. It depends on no other replica, so a joiner changes
// nobody else's pieces.
struct ReplicaPlan {
  struct Route {
    Piece piece;
    const Block* block;
    size_t tensor;
    uint32_t shard;  // Of the engine rank.
    bool twin;       // See pb::SinkPlan::twins.
    bool frozen;
  };

  ReplicaPlan() = default;
  // A copy's routes would point into the original.
  ReplicaPlan(ReplicaPlan&&) = default;
  ReplicaPlan& operator=(ReplicaPlan&&) = default;

  // By tensor and dtype.
  std::map<std::pair<size_t, std::string>, std::vector<Block>> blocks;
  // By engine rank, in the order in which the trainer fills them.
  std::vector<std::vector<Route>> ranks;
  // What every rank's loader is given.
  Layout loaded;
};

// Fails with a LayoutError unless the replica and the trainer hold the same tensors, wholly.
// The message goes on from the replica's name.
absl::StatusOr<ReplicaPlan> PlanReplica(const TrainerPlan& trainer, Layouts layouts);

// For each trainer rank, the blocks and pieces that serve all of `replicas`. With no replica, the blocks
// are in the trainer's own dtypes.
std::vector<pb::SourcePlan> PlanSources(const TrainerPlan& trainer,
                                        const std::vector<const ReplicaPlan*>& replicas);

// `nodes` has the address of each trainer rank's agent.
pb::SinkPlan PlanSink(const ReplicaPlan& replica, size_t rank, const std::vector<std::string>& nodes);

}  // namespace weightsync
