#pragma once

#include "agent/coordinator/coordinator.h"
#include "agent/coordinator/exclusions.h"

namespace weightsync::coordinator {

// What a coordinator tells the operator, the metrics and `weightsync status`. Not thread-safe.
class Roster {
 public:
  // `unix_epoch` is when 1970 began, on the clock that the other times are of.
  pb::Roster Observe(const Coordinator& coordinator, Time now, Time unix_epoch);

 private:
  Exclusions trainer_exclusions_;
  Exclusions replica_exclusions_;
};

// Whether a trainer of one rank, with this layout, could publish to every replica.
absl::Status TryLayout(const Coordinator& coordinator, const pb::Layout& trial);

}  // namespace weightsync::coordinator
