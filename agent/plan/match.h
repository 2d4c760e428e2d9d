#pragma once

#include "absl/status/status.h"
#include "agent/plan/trainer_plan.h"

namespace weightsync {

// Whether a replica holds exactly the trainer's tensors: all of them, wholly, in the same shapes, and in
// dtypes that they can be cast to. The LayoutError's message goes on from the replica's name.
// With `only_adapter`, it need not hold all of them.
absl::Status CheckMatch(const TrainerPlan& trainer, const Layouts& replica, bool only_adapter);

}  // namespace weightsync
