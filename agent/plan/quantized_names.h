#pragma once

#include <map>
#include <memory>
#include <string>

#include "agent/plan/format.h"
#include "agent/plan/trainer_plan.h"

namespace weightsync::plan {

// Formats, by the names of weights.
using WeightFormats = std::map<std::string, std::shared_ptr<const Format>>;

// The weights that a replica takes quantised: those whose codes it holds in `spelling` and, if it has a
// loader that does not list its tensors, those of `index` that its formats target. Fails with a LayoutError
// that goes on from the replica's name.
absl::StatusOr<WeightFormats> FindQuantized(const Layouts& replica, Spellings spelling,
                                            const TrainerPlan& trainer, const TrainerPlan::Index& index);

}  // namespace weightsync::plan
