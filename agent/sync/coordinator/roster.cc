// What the coordinator tells the operator, the metrics and `weightsync status`.

#include <set>

#include "absl/strings/str_replace.h"
#include "agent/sync/coordinator/coordinator.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

pb::TeamState StateOf(const Team& team) {
  pb::TeamState state;
  if (team.members().empty()) return state;
  state.set_ranks(team.members().size());
  state.set_world_size(team.world_size());
  state.set_absent(team.Absent());
  state.set_failure(team.failure());
  std::set<std::string> nodes;
  for (const auto& [rank, member] : team.members()) nodes.insert(member.node);
  state.mutable_nodes()->Add(nodes.begin(), nodes.end());
  return state;
}

std::string AtWork(const Team& team) {
  return absl::StrReplaceAll(team.Unfinished(), {{" did not finish", ": still at work"}});
}

}  // namespace

absl::Status Coordinator::Try(const pb::Layout& trial) const {
  absl::StatusOr<Layout> layout = ParseLayout(trial);
  if (!layout.ok()) return layout.status();
  const absl::StatusOr<TrainerPlan> trainer =
      PlanTrainer({std::make_shared<Layout>(*std::move(layout))}, board_.spec.exclude, board_.spec.lora);
  if (!trainer.ok()) return trainer.status();
  std::set<uint64_t> tried;
  for (const auto& [key, replica] : replicas_) {
    const Team& team = replica.team();
    if (!team.complete() || !tried.insert(team.layout_hash()).second) continue;
    if (const absl::Status status = PlanReplica(*trainer, team.layouts()).status(); !status.ok())
      return LayoutError(team.name(), " ", status.message());
  }
  return absl::OkStatus();
}

void Replica::Describe(const Board& board, pb::ReplicaState& state) const {
  const auto set = [&](pb::ReplicaState::Activity activity, const std::string& detail) {
    state.set_activity(activity);
    state.set_detail(detail);
  };
  if (!team_.complete()) return set(pb::ReplicaState::INCOMPLETE, state.team().absent());
  if (!state.team().refusal().empty()) return set(pb::ReplicaState::REFUSED, state.team().refusal());
  if (state_ == State::kStalled) return set(pb::ReplicaState::STARVED, "no node holds " + missing_);
  if (state_ != State::kIdle) return set(pb::ReplicaState::UPDATING, team_.all_done() ? "" : AtWork(team_));
  if (asleep()) return set(pb::ReplicaState::OFFLOADED, "");
  // A rank that has joined again, after its update or its agent was cut off, shows only that it had a
  // version.
  const bool lost = std::ranges::any_of(
      team_.members(), [](const auto& entry) { return entry.second.seen != 0 && entry.second.holds == 0; });
  state.set_in_doubt((failing() || lost) && !team_.first_call());
  if (failing()) return set(pb::ReplicaState::FAILED, team_.failure());
  const bool current = state.version() != 0 && state.version() >= board.committed();
  if (current) return set(pb::ReplicaState::CURRENT, "");
  if (!team_.first_call()) return set(pb::ReplicaState::IDLE, "it is not calling update");
  set(pb::ReplicaState::WAITING,
      team_.all_called() ? absl::StrCat("for version ", std::max(least_version(), board.committed() + 1))
                         : team_.Awaited("update"));
}

std::string Trainer::Awaits() const {
  if (state_ == State::kFilling) return AtWork(team_);
  if (state_ == State::kDelivering) {
    std::vector<std::string> names;
    for (const Replica* replica : AwakeBehind(attempt_.version)) names.push_back(replica->team().name());
    return absl::StrCat("it streams version ", attempt_.version, " to ", Listed(names));
  }
  if (!team_.first_call()) return "";
  return team_.all_called() ? "the first publish waits for spec.rollouts[].minReplicas"
                            : team_.Awaited("publish");
}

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
    replica.Describe(board_, state);
    if (const std::optional<Time> since = replica.behind_since())
      state.set_behind_since_micros(micros(*since));
  }

  for (const Spec::Group& group : board_.spec.groups) {
    pb::GroupState& state = *roster.add_groups();
    state.set_name(group.name);
    state.set_min_replicas(group.min_replicas);
    state.set_joined(std::ranges::count_if(replicas_, [&](const auto& entry) {
      return entry.second.group() == group.name && entry.second.team().complete();
    }));
  }
  for (const auto& [key, lost, cause, at] : departures_.entries()) {
    if (key == Departures::Key() ? !trainer_.team().members().empty() : replicas_.contains(key)) continue;
    pb::Departure& departure = *roster.add_departures();
    departure.set_group(key.first);
    departure.set_name(key.second);
    departure.set_lost(lost);
    departure.set_cause(cause);
    departure.set_unix_micros(micros(at.value_or(now)));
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
  if (const std::optional<Time> since = trainer_.publishing_since()) {
    roster.set_publishing_since_micros(micros(*since));
    roster.set_publish_awaits(trainer_.Awaits());
  }
  roster.set_copies_differ(board_.copies_differ);
  roster.set_detector_fallback(board_.detector_fallback);

  const std::vector<std::string>& globs = board_.spec.exclude;
  std::vector<const Team*> teams;
  for (const auto& [key, replica] : replicas_) teams.push_back(&replica.team());
  const std::vector<pb::Matches>& on_trainer = trainer_exclusions_.Match(globs, {&trainer_.team()});
  const std::vector<pb::Matches>& on_replicas = replica_exclusions_.Match(globs, teams);
  for (size_t i = 0; i < globs.size(); ++i) {
    pb::Exclusion& exclusion = *roster.add_exclusions();
    exclusion.set_glob(globs[i]);
    *exclusion.mutable_trainer() = on_trainer[i];
    *exclusion.mutable_replicas() = on_replicas[i];
  }
  const Spec::Lora lora = board_.spec.lora;
  roster.set_lora(lora == Spec::Lora::kAdapter ? "Adapter" : lora == Spec::Lora::kMerged ? "Merged" : "None");
  return roster;
}

}  // namespace weightsync
