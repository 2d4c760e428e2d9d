#pragma once

#include <string>
#include <vector>

#include "agent/coordinator/decide_publish.h"
#include "agent/coordinator/prefetch_tracker.h"
#include "agent/coordinator/rank_group.h"
#include "agent/coordinator/sync_state.h"
#include "agent/coordinator/topology.h"

namespace weightsync::coordinator {

// Commits the trainer's versions, and shows them in the SyncState.
//
// clang-format off
//   State       Waits for                                Then
//   Idle        every rank's publish, and any starving   Filling
//               replica; the first time, minReplicas
//   Filling     every rank's Done                        Exchanges their maxima, if they quantise, and waits
//                                                        again. Commits. Delivering if replicas must read live;
//                                                        Filling again if frozen weights have changed and were
//                                                        not kept, or if shared copies differ; otherwise Idle
//   Delivering  every awaited replica to hold it         Idle
// clang-format on
//
// A failure, a lost rank or a deadline while Filling aborts the version, and its number is skipped.
class Trainer {
 public:
  // `announce` is called at each commit, before any rank hears of it.
  Trainer(SyncState& sync, Replicas& replicas, const Topology& topology, const Post& post,
          std::function<void()> announce)
      : sync_(sync),
        replicas_(replicas),
        topology_(topology),
        post_(post),
        announce_(std::move(announce)),
        ranks_("the trainer", pb::Call::PUBLISH, post) {}

  RankGroup& ranks() { return ranks_; }
  const RankGroup& ranks() const { return ranks_; }
  PrefetchTracker& prefetch() { return prefetch_; }

  // The newest version that has been committed or aborted.
  uint64_t closed() const { return state_ == State::kFilling ? attempt_.version() - 1 : highest_; }
  // Whether any version has been opened under this coordinator.
  bool has_opened() const { return attempt_.version() != 0; }
  pb::Retain::Delivery Delivery();
  // The live replicas that may need to be sent the frozen weights of `commit`.
  std::vector<Replica*> WantingFrozen(const Commit& commit) const;

  // When the first call of publish since the last that returned was made.
  std::optional<Time> publishing_since() const { return publishing_since_; }
  // What that waits for, as a clause.
  std::string Awaits() const;

  // Some node has seen this version, so no number up to it may be used again.
  void NoteVersion(uint64_t version) { highest_ = std::max(highest_, version); }
  // The ranks are no longer the same: a new epoch, in which publishes are counted afresh.
  void Recount();
  // Fails the publish that is under way, if there is one.
  void Abort(const absl::Status& cause);
  // The sync has no members, so the last attempt's plans can go.
  void Release() { attempt_.plans = nullptr; }
  // Keeps the sync's upcoming plans in step with the ranks. Call it before Advance.
  void Replan();
  void Advance(Time now);

 private:
  enum class State { kIdle, kFilling, kDelivering };

  std::vector<Replica*> Live(Plans& plans) const;
  // The live replicas that lack the version, and are worth waiting for.
  std::vector<Replica*> AwakeBehind(uint64_t version) const;
  void Gather(Time now);
  absl::Status CheckAgreement();
  // An error if a group has too few replicas and waiting would not help, or `late`.
  absl::StatusOr<bool> HasQuorum(bool late) const;
  PublishFacts FactsFor(uint64_t version, bool frozen_changed) const;
  void Begin(Time now, bool frozen_changed);
  // Opens the attempt on the trainer's nodes, with their plans if those have changed.
  absl::Status Open();
  void Collect(Time now);
  void Exchange();
  // `filled` is all the ranks' answers in one.
  void Explain(const pb::Filled& filled);
  void Deliver(Time now);
  void Return(const pb::Outcome& outcome);
  void AnswerWaits(Time now);
  std::vector<Replica*> Awaited(const pb::Call& wait, Time now);
  // Stops waiting for them, and names them.
  static std::string GiveUpOn(const std::vector<Replica*>& replicas);

  SyncState& sync_;
  Replicas& replicas_;
  const Topology& topology_;
  const Post& post_;
  const std::function<void()> announce_;
  RankGroup ranks_;
  PrefetchTracker prefetch_{post_};
  uint64_t highest_ = 0;
  bool owed_ = true;  // See pb::Retain::Delivery.
  int64_t deltas_in_a_row_ = 0;
  int64_t unmarked_in_a_row_ = 0;
  std::optional<Time> publishing_since_;

  // Of the attempt.
  State state_ = State::kIdle;
  Commit attempt_;
  bool sampling_ = false;
  std::vector<plan::OutputSalts> outputs_;  // By rank.
  bool measuring_ = false;                  // The ranks have yet to exchange their maxima.
  bool frozen_for_all_ = false;  // The frozen weights were kept, or will be served, for every live replica.
  pb::PublishPlan::Awaited awaited_ = pb::PublishPlan::NOBODY;
  Time deadline_;
};

}  // namespace weightsync::coordinator
