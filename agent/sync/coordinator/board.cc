#include "agent/sync/coordinator/board.h"

#include "common/status.h"

namespace weightsync {

absl::StatusOr<const ReplicaPlan*> Plans::For(const Team& replica) {
  if (!trainer_.ok()) return trainer_.status();
  const uint64_t layout = replica.layout_hash();
  auto found = replicas_.find(layout);
  if (found == replicas_.end())
    found = replicas_.emplace(layout, PlanReplica(*trainer_, replica.layouts())).first;
  if (!found->second.ok()) return LayoutError(replica.name(), " ", found->second.status().message());
  return &*found->second;
}

void Plans::KeepOnly(std::map<std::string, std::set<uint64_t>> layouts) {
  layouts.merge(kept_);
  kept_ = std::move(layouts);
  std::erase_if(replicas_, [&](const auto& plan) {
    return std::ranges::none_of(kept_, [&](const auto& group) { return group.second.contains(plan.first); });
  });
}

std::map<uint64_t, const ReplicaPlan*> Plans::known() const {
  std::map<uint64_t, const ReplicaPlan*> plans;
  for (const auto& [layout, plan] : replicas_) {
    if (plan.ok()) plans[layout] = &*plan;
  }
  return plans;
}

pb::Outcome Commit::ToOutcome() const {
  pb::Outcome outcome;
  outcome.set_version(version);
  if (step) outcome.set_step(*step);
  outcome.set_delta(delta);
  outcome.set_reason(reason);
  return outcome;
}

}  // namespace weightsync
