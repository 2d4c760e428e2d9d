// Opens a version on the trainer's nodes, with their plans if those have changed.

#include "agent/plan/copies.h"
#include "agent/plan/messages.h"
#include "agent/sync/coordinator/trainer.h"

namespace weightsync {

absl::Status Trainer::SendPlans(const pb::OpenVersion& open) {
  Plans& plans = *attempt_.plans;
  std::map<std::string, std::set<uint64_t>> layouts;
  std::set<uint64_t> refused;
  for (const auto& [key, replica] : replicas_) {
    if (!replica.team().complete()) continue;
    (plans.For(replica.team()).ok() ? layouts[replica.group()] : refused)
        .insert(replica.team().layout_hash());
  }
  plans.KeepOnly(std::move(layouts), refused);
  const auto fitting = plans.Serve(team_);
  if (!fitting.ok()) return fitting.status();

  uint64_t key = plans.key();
  std::vector<const ReplicaPlan*> served;
  for (const auto& [layout, plan] : *fitting) {
    key = Fold(key, layout);
    served.push_back(plan);
  }
  for (const auto& [rank, member] : team_.members()) key = Fold(key, member.id);
  bool replanned = false;
  for (auto& [rank, member] : team_.members()) replanned |= std::exchange(member.plan_sent, key) != key;
  std::vector<std::string> sources;
  if (replanned) {
    sources = PlanSources(*plans.trainer(), served);
    const std::vector<pb::SourcePlan> copies = PlanCopies(*plans.trainer(), team_.layouts());
    for (size_t rank = 0; rank < sources.size(); ++rank) copies[rank].AppendToString(&sources[rank]);
  }

  std::map<LinkId, pb::Directive> directives;
  for (const auto& [rank, member] : team_.members()) {
    pb::OpenVersion& out = *directives[member.link].mutable_open();
    out.MergeFrom(open);
    out.set_replanned(replanned);
    if (replanned) AddSourcePlan(member.id, std::move(sources[rank]), out);
  }
  for (auto& [link, directive] : directives) post_(link, std::move(directive));
  return absl::OkStatus();
}

}  // namespace weightsync
