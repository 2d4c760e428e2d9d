#pragma once

// Plans as they are sent.

#include <vector>

#include "agent/plan/replica_plan.h"
#include "peer.pb.h"

namespace weightsync::plan {

// For each trainer rank, the blocks and pieces that serve all of `replicas`, and its copies. With no replica,
// the blocks are in the trainer's own dtypes. The trainer's plan was made from `layouts`.
std::vector<pb::SourcePlan> PlanSources(const TrainerPlan& trainer, const Layouts& layouts,
                                        const std::vector<const ReplicaPlan*>& replicas);

// `commit` says where the trainer's ranks are.
pb::EnginePlan PlanEngine(const ReplicaPlan& replica, size_t rank, const pb::CommitRecord& commit);

}  // namespace weightsync::plan
