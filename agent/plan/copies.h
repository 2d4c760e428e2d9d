// Parts of the model that several trainer ranks hold, as under DDP. Each holder fingerprints its copy at
// every publish, and the coordinator compares them.
#pragma once

#include <string>
#include <vector>

#include "agent/plan/trainer_plan.h"
#include "peer.pb.h"

namespace weightsync::plan {

// For each rank, a plan that has only its `copies`. The trainer's plan was made from `layouts`.
std::vector<pb::SourcePlan> PlanCopies(const TrainerPlan& trainer, const Layouts& layouts);

struct CopyDifference {
  // Some copies differ whose holders share the sending, so the version is a mixture of them.
  bool mixed = false;
  // Which other copies differ, as a sentence, or nothing.
  std::string description;
};

struct JoinedDescription {
  std::string text;
  std::string difference;  // Which rank's was passed over, as a sentence, or nothing.
};

// The ranks' pb::Filled::adapter. Of ranks that hold the same tensors, the lowest one's counts.
JoinedDescription JoinDescriptions(const Layouts& layouts, const std::vector<const pb::Filled*>& done);

// `done` is by rank.
CopyDifference CompareCopies(const Layouts& layouts, const std::vector<const pb::Filled*>& done);

}  // namespace weightsync::plan
