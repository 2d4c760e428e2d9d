#include "agent/coordinator/roster.h"

#include <algorithm>
#include <set>

#include "common/status.h"

namespace weightsync::coordinator {
namespace {

pb::RankGroupState StateOf(const RankGroup& ranks) {
  pb::RankGroupState state;
  if (ranks.members().empty()) return state;
  state.set_ranks(ranks.members().size());
  state.set_world_size(ranks.world_size());
  state.set_absent(ranks.Absent());
  state.set_failure(ranks.failure());
  std::set<std::string> nodes;
  std::set<std::string> pods;
  for (const auto& [rank, member] : ranks.members()) {
    nodes.insert(member.node);
    if (!member.pod_name.empty() && pods.insert(member.pod_name).second) state.add_pod_names(member.pod_name);
  }
  state.mutable_nodes()->Add(nodes.begin(), nodes.end());
  return state;
}

}  // namespace

absl::Status TryLayout(const Coordinator& coordinator, const pb::Layout& trial) {
  const Spec& spec = coordinator.sync().spec;
  ASSIGN_OR_RETURN(Layout layout, plan::ParseLayout(trial));
  ASSIGN_OR_RETURN(const plan::TrainerPlan trainer,
                   plan::PlanTrainer({std::make_shared<Layout>(std::move(layout))}, spec.exclude, spec.lora));
  std::set<uint64_t> tried;
  for (const auto& [key, replica] : coordinator.replicas()) {
    const RankGroup& ranks = replica.ranks();
    if (!ranks.complete() || !tried.insert(ranks.layout_hash()).second) continue;
    if (const absl::Status status = plan::PlanReplica(trainer, ranks.layouts()).status(); !status.ok())
      return LayoutError(ranks.name(), " ", status.message());
  }
  return absl::OkStatus();
}

pb::Roster Roster::Observe(const Coordinator& coordinator, Time now, Time unix_epoch) {
  const SyncState& sync = coordinator.sync();
  const Trainer& trainer = coordinator.trainer();
  const Replicas& replicas = coordinator.replicas();
  const Checks& checks = coordinator.checks();
  const auto micros = [&](Time time) {
    return std::chrono::duration_cast<std::chrono::microseconds>(time - unix_epoch).count();
  };
  pb::Roster roster;
  *roster.mutable_trainer() = StateOf(trainer.ranks());
  Plans* plans = sync.plans();
  if (plans != nullptr)
    roster.mutable_trainer()->set_refusal(std::string(plans->trainer().status().message()));

  for (const auto& [key, replica] : replicas) {
    pb::ReplicaState& state = *roster.add_replicas();
    state.set_group(replica.group());
    state.set_name(replica.name());
    *state.mutable_rank_group() = StateOf(replica.ranks());
    if (plans != nullptr && plans->trainer().ok() && replica.ranks().complete()) {
      const absl::StatusOr<const plan::ReplicaPlan*> plan = plans->For(replica.ranks());
      state.mutable_rank_group()->set_refusal(std::string(plan.status().message()));
      if (plan.ok()) state.set_tiers((*plan)->AllTiers().SerializeAsString());
    }
    std::set<std::string> pods;
    for (const auto& [rank, member] : replica.ranks().members()) pods.insert(member.pod);
    state.mutable_pods()->Add(pods.begin(), pods.end());
    state.set_version(replica.reported());
    const auto group = std::ranges::find(sync.spec.groups, replica.group(), &Spec::Group::name);
    state.set_stale(group != sync.spec.groups.end() && replica.BehindFor(group->stale_after, now));
    state.set_check_failed(replica.check_failed());
    replica.Describe(sync, state);
    if (const std::optional<Time> since = replica.behind_since())
      state.set_behind_since_micros(micros(*since));
  }

  for (const Spec::Group& group : sync.spec.groups) {
    pb::GroupState& state = *roster.add_groups();
    state.set_name(group.name);
    state.set_min_replicas(group.min_replicas);
    state.set_joined(std::ranges::count_if(replicas, [&](const auto& entry) {
      return entry.second.group() == group.name && entry.second.ranks().complete();
    }));
  }
  for (const auto& [key, lost, cause, at] : coordinator.departures().entries()) {
    if (key == Departures::Key() ? !trainer.ranks().members().empty() : replicas.contains(key)) continue;
    pb::Departure& departure = *roster.add_departures();
    departure.set_group(key.first);
    departure.set_name(key.second);
    departure.set_lost(lost);
    departure.set_cause(cause);
    departure.set_unix_micros(micros(at.value_or(now)));
  }

  if (const std::optional<Commit>& commit = sync.commit) {
    pb::LastUpdate& update = *roster.mutable_last_update();
    const pb::CommitRecord& record = commit->record;
    update.set_version(record.version());
    if (record.has_step()) update.set_step(record.step());
    update.set_delta(record.delta());
    update.set_reason(record.reason().detail());
    update.set_wire_bytes(record.wire_bytes());
    roster.set_copies_differ(record.copies_differ());
    update.set_unix_micros(micros(commit->at));
  }
  const auto dated = [&](const Checks::Last& last) {
    pb::LastCheck check = last.check.value_or(pb::LastCheck());
    check.set_unix_micros(micros(last.at.value_or(now)));
    return check;
  };
  if (checks.last().check) *roster.mutable_last_check() = dated(checks.last());
  if (checks.last_audit().check) *roster.mutable_last_audit() = dated(checks.last_audit());
  roster.set_repairs(checks.repairs());
  if (const std::optional<Time> since = trainer.publishing_since()) {
    roster.set_publishing_since_micros(micros(*since));
    roster.set_publish_awaits(trainer.Awaits());
  }
  roster.set_detector_fallback(sync.detector_fallback);

  const std::vector<std::string>& globs = sync.spec.exclude;
  std::vector<const RankGroup*> groups;
  for (const auto& [key, replica] : replicas) groups.push_back(&replica.ranks());
  const std::vector<pb::Matches>& on_trainer = trainer_exclusions_.Match(globs, {&trainer.ranks()});
  const std::vector<pb::Matches>& on_replicas = replica_exclusions_.Match(globs, groups);
  for (size_t i = 0; i < globs.size(); ++i) {
    pb::Exclusion& exclusion = *roster.add_exclusions();
    exclusion.set_glob(globs[i]);
    *exclusion.mutable_trainer() = on_trainer[i];
    *exclusion.mutable_replicas() = on_replicas[i];
  }
  const Spec::Lora lora = sync.spec.lora;
  roster.set_lora(lora == Spec::Lora::kAdapter ? "Adapter" : lora == Spec::Lora::kMerged ? "Merged" : "None");
  return roster;
}

}  // namespace weightsync::coordinator
