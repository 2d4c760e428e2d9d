// What the coordinator tells the operator.

#include <set>

#include "agent/sync/coordinator/coordinator.h"

namespace weightsync {
namespace {

pb::TeamState StateOf(const Team& team) {
  pb::TeamState state;
  if (team.members().empty()) return state;
  state.set_ranks(team.members().size());
  state.set_world_size(team.world_size());
  state.set_absent(team.Absent());
  state.set_failure(team.failure());
  return state;
}

}  // namespace

pb::Roster Coordinator::Observe(Time now, Time unix_epoch) {
  const auto micros = [&](Time time) {
    return std::chrono::duration_cast<std::chrono::microseconds>(time - unix_epoch).count();
  };
  pb::Roster roster;
  *roster.mutable_trainer() = StateOf(trainer_.team());
  Plans* plans = board_.upcoming ? board_.upcoming.get()
                 : board_.commit ? board_.commit->plans.get()
                                 : nullptr;
  if (plans != nullptr)
    roster.mutable_trainer()->set_refusal(std::string(plans->trainer().status().message()));

  for (const auto& [key, replica] : replicas_) {
    pb::ReplicaState& state = *roster.add_replicas();
    state.set_group(replica.group());
    state.set_name(replica.name());
    *state.mutable_team() = StateOf(replica.team());
    if (plans != nullptr && plans->trainer().ok() && replica.team().complete())
      state.mutable_team()->set_refusal(std::string(plans->For(replica.team()).status().message()));
    std::set<std::string> pods;
    for (const auto& [rank, member] : replica.team().members()) pods.insert(member.pod);
    state.mutable_pods()->Add(pods.begin(), pods.end());
    state.set_version(replica.reported());
    const auto group = std::ranges::find(board_.spec.groups, replica.group(), &Spec::Group::name);
    state.set_stale(group != board_.spec.groups.end() && replica.BehindFor(group->stale_after, now));
    state.set_check_failed(replica.check_failed());
  }

  if (const std::optional<Commit>& commit = board_.commit) {
    pb::LastUpdate& update = *roster.mutable_last_update();
    update.set_version(commit->version);
    if (commit->step) update.set_step(*commit->step);
    update.set_delta(commit->delta);
    update.set_reason(commit->reason);
    update.set_wire_bytes(commit->wire_bytes);
    update.set_unix_micros(micros(commit->at));
  }
  const auto dated = [&](const Checks::Last& last) {
    pb::LastCheck check = last.check.value_or(pb::LastCheck());
    check.set_unix_micros(micros(last.at.value_or(now)));
    return check;
  };
  if (checks_.last().check) *roster.mutable_last_check() = dated(checks_.last());
  if (checks_.last_audit().check) *roster.mutable_last_audit() = dated(checks_.last_audit());
  roster.set_repairs(checks_.repairs());
  return roster;
}

}  // namespace weightsync
