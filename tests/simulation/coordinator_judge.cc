#include "tests/simulation/coordinator_judge.h"

#include "absl/strings/match.h"
#include "agent/coordinator/admission.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// The coordinator's own grace, and a few of its ticks.
constexpr Duration kDeadlineSlack = 700ms;

// Without the layouts and plans, which would bury the rest.
std::string Brief(pb::Event event) {
  if (event.has_join()) event.mutable_join()->clear_layout();
  return event.ShortDebugString();
}

std::string Brief(pb::Directive directive) {
  if (directive.has_open()) directive.mutable_open()->clear_sources();
  if (directive.round().has_plan()) directive.mutable_round()->mutable_plan()->clear_parts();
  return directive.ShortDebugString();
}

}  // namespace

void CoordinatorJudge::CheckIdleState() {
  for (const auto& [number, connection] : connections_) connection.flush();
  for (const auto& [id, member] : members_) {
    if (!member.call || member.call->kind() == pb::Call::SERVE) continue;
    if (Now() > std::max(member.waiting_since + kTimeout, process_.frozen_until) + kDeadlineSlack)
      Fail(absl::StrCat("the coordinator has let ", coordinator::RankName(member.join),
                        " wait past its deadline."));
    if (member.pending != pb::Directive::kRound) continue;
    for (const auto& [number, connection] : connections_) {
      Require(std::ranges::count(connection.retain.pinned(), member.round) > 0, "a round reads version ",
              member.round, ", which ", connection.node, " has not been told to keep.");
    }
  }
}

int CoordinatorJudge::OnAttach(const pb::NodeHello& hello, std::function<void()> flush) {
  CheckIdleState();
  if (tracing) Note("<- connection ", connections_made_ + 1, " ", hello.ShortDebugString());
  const auto other = std::ranges::find_if(
      connections_, [&](const auto& connection) { return connection.second.node == hello.node(); });
  Reach(kTwoConnections, other != connections_.end());
  if (other != connections_.end()) OnDetach(other->first);
  highest_ = std::max({highest_, hello.highest_version(), hello.commit().version()});
  retired_.insert(hello.commit().retired().begin(), hello.commit().retired().end());
  connections_[++connections_made_] = {hello.node(), std::move(flush)};
  return connections_made_;
}

void CoordinatorJudge::OnDetach(int connection) {
  CheckIdleState();
  if (!connections_.contains(connection)) return;
  Note("loses connection ", connection, " from ", connections_.at(connection).node);
  Remove([&](uint64_t, const Member& member) { return member.connection == connection; });
  connections_.erase(connection);
}

void CoordinatorJudge::OnEvent(int connection, const pb::Event& event) {
  CheckIdleState();
  if (!connections_.contains(connection)) return;
  if (tracing) Note("<- ", connections_.at(connection).node, " ", Brief(event));
  if (event.has_join()) {
    pb::Join& join = connections_.at(connection).joining[event.member()] = event.join();
    return join.clear_layout();
  }
  const auto found = members_.find(event.member());
  if (found == members_.end() || found->second.connection != connection)
    return Reach(kLateDone, event.has_done());
  Member& member = found->second;
  const bool current = member.call && member.sequence == event.sequence();
  if (event.has_leave()) {
    Remove([&](uint64_t id, const Member&) { return id == event.member(); });
  } else if (event.has_call()) {
    EndCall(member);
    member.call = event.call();
    member.sequence = event.sequence();
    member.waiting_since = Now();
    member.verified = false;
  } else if (event.has_cancel() && current) {
    EndCall(member);
  } else if (event.has_done() && current) {
    OnDone(member, event.done());
  }
}

void CoordinatorJudge::Admit(int connection, uint64_t id) {
  const Member member{connection, connections_.at(connection).joining.at(id)};
  if (member.trainer()) {
    Require(!replaced_.contains(member.join.token()), coordinator::RankName(member.join),
            " came back after it was replaced.");
    for (const auto& [token, other] : trainers_) {
      if (!member.join.resumed() && member.ConflictsWith(other) && token != member.join.token())
        replaced_.insert(token);
    }
    trainers_.emplace(member.join.token(), member);
  }
  Remove([&](uint64_t its_id, const Member& other) {
    const bool conflicts = member.ConflictsWith(other);
    if (conflicts && other.join.token() != member.join.token()) {
      Require(!member.join.resumed(), coordinator::RankName(member.join),
              " came back, and displaced its successor.");
      const auto death = observed_.deaths.find(member.join.token());
      Require(death == observed_.deaths.end() || death->second >= other.admitted,
              coordinator::RankName(member.join), " displaced a rank that joined after its own death.");
      Reach(kSupersededInCall, other.pending != pb::Directive::BODY_NOT_SET);
    }
    return conflicts || its_id == id;
  });
  highest_ = std::max(highest_, member.join.seen());
  members_.emplace(id, member);
}

void CoordinatorJudge::Remove(const std::function<bool(uint64_t, const Member&)>& gone) {
  for (auto it = members_.begin(); it != members_.end();) {
    if (!gone(it->first, it->second)) {
      ++it;
      continue;
    }
    EndCall(it->second);
    it = members_.erase(it);
    last_departure_ = Now();
  }
}

void CoordinatorJudge::EndCall(Member& member) {
  if (member.trainer() && std::exchange(attempt_.open, false)) Reach(kAbortedFill);
  member.call.reset();
  member.pending = pb::Directive::BODY_NOT_SET;
}

void CoordinatorJudge::OnDone(Member& member, const pb::Done& done) {
  const pb::Directive::BodyCase work = std::exchange(member.pending, pb::Directive::BODY_NOT_SET);
  if (work == pb::Directive::kFill && member.call) attempt_.filled[member.join.rank()] = member.call->step();
  if (work == pb::Directive::kRound || work == pb::Directive::kProve)
    member.verified = done.applied().shortfall_case() == pb::Applied::SHORTFALL_NOT_SET;
  Reach(kStalledRound, done.applied().has_missing());
  Reach(kDirtyRound, done.applied().has_dirty());
  Reach(kStoreRefused, done.filled().has_refusal());
}

void CoordinatorJudge::OnDirective(int connection, const pb::Directive& directive) {
  if (!connections_.contains(connection)) return;
  if (tracing) Note("-> ", connections_.at(connection).node, " ", Brief(directive));
  if (directive.has_open()) incarnation_ = directive.open().incarnation();
  if (directive.has_committed()) OnCommit(connections_.at(connection), directive.committed());
  if (directive.has_retain()) OnRetain(connections_.at(connection), directive.retain());
  if (directive.has_release()) {
    Require(members_.empty() && Now() >= last_departure_ + kTimeout,
            "the sync was released before it had been without members for a timeout.");
    observed_.last_commit = nullptr;
  }
  if (directive.has_evict()) OnEvict(directive.member(), directive.evict());
  if (directive.member() == 0 || directive.has_evict()) return;
  if (directive.has_challenge())
    return Reach(kDeadJoiner, observed_.deaths.contains(
                                  connections_.at(connection).joining.at(directive.member()).token()));
  if (directive.sequence() == 0) return Admit(connection, directive.member());

  const auto found = members_.find(directive.member());
  if (found == members_.end() || found->second.sequence != directive.sequence()) return;
  Member& member = found->second;
  member.waiting_since = Now();
  if (directive.has_outcome()) return OnOutcome(member, directive.outcome());
  if (directive.has_deliver()) return Reach(kDelivering);
  if (directive.has_fill()) OnFill(member, directive.fill());
  if (directive.has_round()) OnRound(member, directive.round());
  if (directive.has_prove() && member.call) member.round = member.call->digest().version();
  if (directive.has_finish()) {
    RequireVerified(member, member.round, /*finished=*/false);
    observed_.triggers[Observations::Trigger::kFinish].Notify();
  }
  member.pending = directive.body_case();
}

// A rank that a join supersedes keeps its place here until Admit has judged that join.
void CoordinatorJudge::OnEvict(uint64_t id, const pb::Failure& cause) {
  Reach(kResumedRefused, !members_.contains(id) && absl::StrContains(cause.message(), "while"));
  Remove([&](uint64_t its_id, const Member& member) {
    return its_id == id && retired_.contains(member.join.token());
  });
}

void CoordinatorJudge::OnFill(const Member& member, const pb::Fill& fill) {
  if (fill.version() == attempt_.version) return;
  Require(fill.version() > highest_, "version ", fill.version(), " was opened after ", highest_, ".");
  highest_ = fill.version();
  attempt_ = {
      .version = fill.version(), .opened = Now(), .world_size = member.join.world_size(), .open = true};
  observed_.last_commit = nullptr;
  observed_.triggers[Observations::Trigger::kFill].Notify();
}

void CoordinatorJudge::OnCommit(Connection& connection, const pb::CommitRecord& record) {
  // An agent that was killed while it was frozen may commit long afterwards, and no node hears of that.
  if (process_.killed) return;
  const uint64_t version = record.version();
  Require(std::exchange(connection.committed, version) < version, connection.node,
          " was told of an older commit.");
  const auto known = observed_.commits.find({version, record.incarnation()});
  if (known != observed_.commits.end()) {
    pb::CommitRecord made = known->second.record;
    // It carries the fencing as that stands now: the list may have grown, and a node may have brought word of
    // the ranks of a later commit.
    *made.mutable_retired() = record.retired();
    for (auto later = known; later != observed_.commits.end(); ++later) {
      if (later->first.first > version && std::ranges::equal(later->second.record.tokens(), record.tokens()))
        *made.mutable_tokens() = record.tokens();
    }
    Require(made.SerializeAsString() == record.SerializeAsString(), "commit ", version,
            " has changed since it was made.");
    return Reach(kTakenUp, record.incarnation() != incarnation_);
  }
  Require(attempt_.version == version && attempt_.open && record.incarnation() == incarnation_, "version ",
          version, " was committed after it had been aborted.");
  Require(attempt_.filled.size() == attempt_.world_size, "version ", version,
          " was committed before every rank had finished.");
  for (const auto& [rank, step] : attempt_.filled)
    Require(step == record.step(), "version ", version, " mixes steps ", step, " and ", record.step(), ".");
  attempt_.open = false;
  const uint64_t newest = observed_.commits.empty() ? 0 : observed_.commits.rbegin()->first.first;
  Require(version > newest || observed_.may_reuse_versions, "version ", version, " was committed after ",
          newest, ".");

  for (const auto& [key, earlier] : observed_.commits)
    Reach(kNewWorldSize, earlier.record.node_of_rank_size() != record.node_of_rank_size());
  observed_.last_commit = &(observed_.commits[{version, incarnation_}] = {record, attempt_.opened});
  observed_.triggers[Observations::Trigger::kCommit].Notify();
}

void CoordinatorJudge::OnRound(Member& member, const pb::Round& round) {
  member.round = round.version();
  member.verified = false;
  // A scrape takes as long as the rest of a round.
  if (round.mode() != pb::Round::CHECK && Dice().OneIn(8)) {
    Scrape scrape;
    coordinator_.Collect(kSync, scrape);
    const std::string unready =
        absl::StrCat("weightsync_replica_ready{sync=\"", kSync, "\",group=\"", member.join.group(),
                     "\",replica=\"", member.join.replica(), "\"} 0");
    Require(absl::StrContains(scrape.Text(), unready), "replica ", member.join.replica(),
            " is written while it counts as ready.");
  }
  observed_.triggers[Observations::Trigger::kRound].Notify();
  for (const pb::Chain& chain : connections_.at(member.connection).retain.chains()) {
    if (chain.upstream().empty()) continue;
    observed_.relay = chain.upstream(0);
    observed_.relay_named.Notify();
  }
}

void CoordinatorJudge::OnRetain(Connection& connection, const pb::Retain& retain) {
  connection.retain = retain;
  for (const pb::Chain& chain : retain.chains()) {
    for (const auto* others : {&chain.upstream(), &chain.subscribed(), &chain.holders()})
      Require(std::ranges::count(*others, connection.node) == 0, connection.node, " is its own relay.");
  }
}

void CoordinatorJudge::OnOutcome(Member& member, const pb::Outcome& outcome) {
  if (member.call && member.call->kind() == pb::Call::UPDATE && outcome.version() != 0)
    RequireVerified(member, outcome.version(), /*finished=*/true);
  Reach(kProvedByDigest, outcome.kind() == pb::Outcome::PROVED);
  Reach(kDeadlineEnforced, outcome.failure().kind() == pb::Failure::TIMEOUT);
  Reach(kStepsDisagreed, absl::StrContains(outcome.failure().message(), "the same step"));
  if (outcome.has_failure() && member.call && member.call->kind() == pb::Call::PUBLISH) EndCall(member);
  member.call.reset();
  member.pending = pb::Directive::BODY_NOT_SET;
}

void CoordinatorJudge::RequireVerified(const Member& member, uint64_t version, bool finished) const {
  const auto ranks = std::ranges::count_if(members_, [&](const auto& entry) {
    const Member& other = entry.second;
    return member.SameJob(other) && other.round == version && other.verified &&
           (!finished || other.pending == pb::Directive::BODY_NOT_SET);
  });
  Require(ranks == member.join.world_size(), "replica ", member.join.replica(), " went on with version ",
          version, " before all its ranks had ", finished ? "finished" : "verified", " it.");
}

}  // namespace weightsync::simulation
