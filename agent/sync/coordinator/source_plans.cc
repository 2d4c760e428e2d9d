// Opens a version on the trainer's nodes, with their plans if those have changed.

#include "agent/sync/coordinator/trainer.h"

namespace weightsync {

void Trainer::SendPlans(const pb::OpenVersion& open) {
  Plans& plans = *attempt_.plans;
  std::map<std::string, std::set<uint64_t>> layouts;
  for (const auto& [key, replica] : replicas_) {
    if (!replica.team().complete() || !plans.For(replica.team()).ok()) continue;
    layouts[replica.group()].insert(replica.team().layout_hash());
  }
  plans.KeepOnly(std::move(layouts));

  uint64_t key = plans.key();
  std::vector<const ReplicaPlan*> served;
  for (const auto& [layout, plan] : plans.known()) {
    key = Fold(key, layout);
    served.push_back(plan);
  }
  for (const auto& [rank, member] : team_.members()) key = Fold(key, member.id);
  bool replanned = false;
  for (auto& [rank, member] : team_.members()) replanned |= std::exchange(member.plan_sent, key) != key;
  std::vector<pb::SourcePlan> sources;
  if (replanned) sources = PlanSources(*plans.trainer(), served);

  std::map<LinkId, pb::Directive> directives;
  for (const auto& [rank, member] : team_.members()) {
    pb::OpenVersion& out = *directives[member.link].mutable_open();
    out.MergeFrom(open);
    out.set_replanned(replanned);
    if (replanned) (*out.mutable_plans())[member.id] = std::move(sources[rank]);
  }
  for (auto& [link, directive] : directives) post_(link, std::move(directive));
}

}  // namespace weightsync
