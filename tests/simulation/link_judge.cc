#include "tests/simulation/link_judge.h"

#include "absl/strings/match.h"
#include "agent/sync/coordinator/admission.h"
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
  if (directive.has_open()) directive.mutable_open()->clear_plans();
  if (directive.round().has_plan()) directive.mutable_round()->mutable_plan()->clear_pieces();
  return directive.ShortDebugString();
}

}  // namespace

void LinkJudge::CheckIdleState() {
  for (const auto& [number, link] : links_) link.flush();
  for (const auto& [member, seat] : seats_) {
    if (!seat.call || seat.call->kind() == pb::Call::SERVE) continue;
    if (Now() > std::max(seat.waiting_since + kTimeout, process_.frozen_until) + kDeadlineSlack)
      Fail(absl::StrCat("the coordinator has let ", RankName(seat.join), " wait past its deadline."));
    if (seat.pending != pb::Directive::kRound) continue;
    for (const auto& [number, link] : links_) {
      Require(std::ranges::count(link.retain.pinned(), seat.round) > 0, "a round reads version ", seat.round,
              ", which ", link.node, " has not been told to keep.");
    }
  }
}

int LinkJudge::OnAttach(const pb::NodeHello& hello, std::function<void()> flush) {
  CheckIdleState();
  if (tracing) Note("<- link ", links_made_ + 1, " ", hello.ShortDebugString());
  const auto other =
      std::ranges::find_if(links_, [&](const auto& link) { return link.second.node == hello.node(); });
  Reach(kTwoLinks, other != links_.end());
  if (other != links_.end()) OnDetach(other->first);
  highest_ = std::max({highest_, hello.highest_version(), hello.commit().version()});
  retired_.insert(hello.commit().retired().begin(), hello.commit().retired().end());
  links_[++links_made_] = {hello.node(), std::move(flush)};
  return links_made_;
}

void LinkJudge::OnDetach(int link) {
  CheckIdleState();
  if (!links_.contains(link)) return;
  Note("loses link ", link, " from ", links_.at(link).node);
  Unseat([&](uint64_t, const Seat& seat) { return seat.link == link; });
  links_.erase(link);
}

void LinkJudge::OnEvent(int link, const pb::Event& event) {
  CheckIdleState();
  if (!links_.contains(link)) return;
  if (tracing) Note("<- ", links_.at(link).node, " ", Brief(event));
  if (event.has_join()) {
    pb::Join& join = links_.at(link).joining[event.member()] = event.join();
    return join.clear_layout();
  }
  const auto found = seats_.find(event.member());
  if (found == seats_.end() || found->second.link != link) return Reach(kLateDone, event.has_done());
  Seat& seat = found->second;
  const bool current = seat.call && seat.sequence == event.sequence();
  if (event.has_leave()) {
    Unseat([&](uint64_t member, const Seat&) { return member == event.member(); });
  } else if (event.has_call()) {
    EndCall(seat);
    seat.call = event.call();
    seat.sequence = event.sequence();
    seat.waiting_since = Now();
    seat.verified = false;
  } else if (event.has_cancel() && current) {
    EndCall(seat);
  } else if (event.has_done() && current) {
    OnDone(seat, event.done());
  }
}

void LinkJudge::Admit(int link, uint64_t member) {
  const Seat seat{link, links_.at(link).joining.at(member)};
  if (seat.trainer()) {
    Require(!replaced_.contains(seat.join.token()), RankName(seat.join), " came back after it was replaced.");
    for (const auto& [token, other] : trainers_) {
      if (!seat.join.resumed() && seat.ConflictsWith(other) && token != seat.join.token())
        replaced_.insert(token);
    }
    trainers_.emplace(seat.join.token(), seat);
  }
  Unseat([&](uint64_t its_member, const Seat& other) {
    const bool conflicts = seat.ConflictsWith(other);
    if (conflicts && other.join.token() != seat.join.token()) {
      Require(!seat.join.resumed(), RankName(seat.join), " came back, and displaced its successor.");
      const auto death = observed_.deaths.find(seat.join.token());
      Require(death == observed_.deaths.end() || death->second >= other.admitted, RankName(seat.join),
              " displaced a rank that joined after its own death.");
      Reach(kSupersededInCall, other.pending != pb::Directive::BODY_NOT_SET);
    }
    return conflicts || its_member == member;
  });
  highest_ = std::max(highest_, seat.join.seen());
  seats_.emplace(member, seat);
}

void LinkJudge::Unseat(const std::function<bool(uint64_t, const Seat&)>& gone) {
  for (auto it = seats_.begin(); it != seats_.end();) {
    if (!gone(it->first, it->second)) {
      ++it;
      continue;
    }
    EndCall(it->second);
    it = seats_.erase(it);
    last_departure_ = Now();
  }
}

void LinkJudge::EndCall(Seat& seat) {
  if (seat.trainer() && std::exchange(attempt_.open, false)) Reach(kAbortedFill);
  seat.call.reset();
  seat.pending = pb::Directive::BODY_NOT_SET;
}

void LinkJudge::OnDone(Seat& seat, const pb::Done& done) {
  const pb::Directive::BodyCase work = std::exchange(seat.pending, pb::Directive::BODY_NOT_SET);
  if (work == pb::Directive::kFill && seat.call) attempt_.filled[seat.join.rank()] = seat.call->step();
  if (work == pb::Directive::kRound || work == pb::Directive::kProve)
    seat.verified = done.missing().empty() && !done.dirty();
  Reach(kStalledRound, !done.missing().empty());
  Reach(kDirtyRound, done.dirty());
  Reach(kStoreRefused, !done.unkept().empty());
}

void LinkJudge::OnDirective(int link, const pb::Directive& directive) {
  if (!links_.contains(link)) return;
  if (tracing) Note("-> ", links_.at(link).node, " ", Brief(directive));
  if (directive.has_open()) incarnation_ = directive.open().incarnation();
  if (directive.has_committed()) OnCommit(links_.at(link), directive.committed());
  if (directive.has_retain()) links_.at(link).retain = directive.retain();
  if (directive.has_release()) {
    Require(seats_.empty() && Now() >= last_departure_ + kTimeout,
            "the sync was released before it had been without members for a timeout.");
    observed_.last_commit = nullptr;
  }
  if (directive.has_evict()) OnEvict(directive.member(), directive.evict());
  if (directive.member() == 0 || directive.has_evict()) return;
  if (directive.has_challenge())
    return Reach(kDeadJoiner,
                 observed_.deaths.contains(links_.at(link).joining.at(directive.member()).token()));
  if (directive.sequence() == 0) return Admit(link, directive.member());

  const auto found = seats_.find(directive.member());
  if (found == seats_.end() || found->second.sequence != directive.sequence()) return;
  Seat& seat = found->second;
  seat.waiting_since = Now();
  if (directive.has_outcome()) return OnOutcome(seat, directive.outcome());
  if (directive.has_deliver()) return Reach(kDelivering);
  if (directive.has_fill()) OnFill(seat, directive.fill());
  if (directive.has_round()) OnRound(seat, directive.round());
  if (directive.has_prove() && seat.call) seat.round = seat.call->receipt().version();
  if (directive.has_finish()) {
    RequireVerified(seat, seat.round, /*finished=*/false);
    observed_.triggers[Observations::Trigger::kFinish].Notify();
  }
  seat.pending = directive.body_case();
}

// A rank that a join supersedes keeps its place here until Admit has judged that join.
void LinkJudge::OnEvict(uint64_t member, const pb::Failure& cause) {
  Reach(kResumedRefused, !seats_.contains(member) && absl::StrContains(cause.message(), "while"));
  Unseat([&](uint64_t its_member, const Seat& seat) {
    return its_member == member && retired_.contains(seat.join.token());
  });
}

void LinkJudge::OnFill(const Seat& seat, const pb::Fill& fill) {
  if (fill.version() == attempt_.version) return;
  Require(fill.version() > highest_, "version ", fill.version(), " was opened after ", highest_, ".");
  highest_ = fill.version();
  attempt_ = {.version = fill.version(), .opened = Now(), .world_size = seat.join.world_size(), .open = true};
  observed_.last_commit = nullptr;
  observed_.triggers[Observations::Trigger::kFill].Notify();
}

void LinkJudge::OnCommit(Link& link, const pb::CommitRecord& record) {
  // An agent that was killed while it was frozen may commit long afterwards, and no node hears of that.
  if (process_.killed) return;
  const uint64_t version = record.version();
  Require(std::exchange(link.committed, version) < version, link.node, " was told of an older commit.");
  const auto known = observed_.commits.find({version, record.incarnation()});
  if (known != observed_.commits.end()) {
    pb::CommitRecord made = known->second.record;
    *made.mutable_retired() = record.retired();  // The list may grow after the commit.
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

void LinkJudge::OnRound(Seat& seat, const pb::Round& round) {
  seat.round = round.version();
  seat.verified = false;
  Require(std::ranges::count(round.relays(), links_.at(seat.link).node) == 0, "a node is its own relay.");
  // A scrape takes as long as the rest of a round.
  if (round.write() && Dice().OneIn(8)) {
    Scrape scrape;
    coordinator_.Collect(kSync, scrape);
    const std::string unready =
        absl::StrCat("weightsync_replica_ready{sync=\"", kSync, "\",group=\"", seat.join.group(),
                     "\",replica=\"", seat.join.replica(), "\"} 0");
    Require(absl::StrContains(scrape.Text(), unready), "replica ", seat.join.replica(),
            " is written while it counts as ready.");
  }
  observed_.triggers[Observations::Trigger::kRound].Notify();
  if (round.relays().empty()) return;
  observed_.relay = round.relays(0);
  observed_.relay_named.Notify();
}

void LinkJudge::OnOutcome(Seat& seat, const pb::Outcome& outcome) {
  if (seat.call && seat.call->kind() == pb::Call::UPDATE && outcome.version() != 0)
    RequireVerified(seat, outcome.version(), /*finished=*/true);
  Reach(kProvedByReceipt, outcome.kept());
  Reach(kDeadlineEnforced, outcome.failure().kind() == pb::Failure::TIMEOUT);
  Reach(kStepsDisagreed, absl::StrContains(outcome.failure().message(), "the same step"));
  if (outcome.has_failure() && seat.call && seat.call->kind() == pb::Call::PUBLISH) EndCall(seat);
  seat.call.reset();
  seat.pending = pb::Directive::BODY_NOT_SET;
}

void LinkJudge::RequireVerified(const Seat& seat, uint64_t version, bool finished) const {
  const auto ranks = std::ranges::count_if(seats_, [&](const auto& entry) {
    const Seat& other = entry.second;
    return seat.SameJob(other) && other.round == version && other.verified &&
           (!finished || other.pending == pb::Directive::BODY_NOT_SET);
  });
  Require(ranks == seat.join.world_size(), "replica ", seat.join.replica(), " went on with version ", version,
          " before all its ranks had ", finished ? "finished" : "verified", " it.");
}

}  // namespace weightsync::simulation
