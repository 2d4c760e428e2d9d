// Plans as they are sent. They are written straight to bytes, because a piece takes about 45 bytes in that
// form, and 250 bytes in five allocations as a message.

#pragma once

#include <string>
#include <vector>

#include "agent/plan/replica_plan.h"
#include "peer.pb.h"

namespace weightsync {

// For each trainer rank, a serialized pb::SourcePlan: the blocks and pieces that serve all of `replicas`.
// With no replica, the blocks are in the trainer's own dtypes.
std::vector<std::string> PlanSources(const TrainerPlan& trainer,
                                     const std::vector<const ReplicaPlan*>& replicas);

// A serialized pb::SinkPlan. `nodes` has the address of each trainer rank's agent.
std::string PlanSink(const ReplicaPlan& replica, size_t rank, const std::vector<std::string>& nodes);

// A plan of more bytes than this stays serialized inside its directive, as an unknown field. On the wire that
// makes no difference, but it can be read only once the directive has been serialized and parsed.
inline constexpr size_t kMostParsedPlanBytes = 16 << 10;

void AddSourcePlan(uint64_t member, std::string plan, pb::OpenVersion& open);
void SetSinkPlan(std::string plan, pb::Round& round);

}  // namespace weightsync
