#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "agent/sync/coordinator/board.h"
#include "agent/sync/coordinator/replica.h"
#include "agent/sync/coordinator/staging.h"
#include "agent/sync/coordinator/team.h"

namespace weightsync {

// Commits the trainer's versions, and writes them on the board.
//
//   State       Waits for                               Then
//   Idle        every rank's publish; the first time,   Filling
//               spec.rollouts[].minReplicas too
//   Filling     every rank's Done                       commits; Delivering if some node kept no bytes,
//                                                       Filling again if the frozen base has changed
//                                                       and was not staged, or if shared copies
//                                                       differ; otherwise Idle
//   Delivering  every live replica to hold the version  Idle
//
// A failure, a lost rank or a deadline while Filling aborts the version, and its number is skipped.
class Trainer {
 public:
  // `announce` is called at each commit, before any rank hears of it.
  Trainer(Board& board, Replicas& replicas, const Relays& relays, const Post& post,
          std::function<void()> announce)
      : board_(board),
        replicas_(replicas),
        relays_(relays),
        post_(post),
        announce_(std::move(announce)),
        team_("the trainer", pb::Call::PUBLISH, post) {}

  Team& team() { return team_; }
  const Team& team() const { return team_; }
  Staging& staging() { return staging_; }

  // The newest version that has been committed or aborted.
  uint64_t closed() const { return state_ == State::kFilling ? attempt_.version - 1 : highest_; }
  // Whether any version has been opened under this coordinator.
  bool has_opened() const { return attempt_.version != 0; }
  // Whether every live replica holds the committed version, and there is one.
  bool delivered() const;
  // The live replicas that may need to be sent the frozen base of `commit`.
  std::vector<Replica*> WantingBase(const Commit& commit) const;

  // When the first call of publish since the last that returned was made.
  std::optional<Time> publishing_since() const { return publishing_since_; }
  // What that waits for, as a clause. See roster.cc.
  std::string Awaits() const;

  // Some node has seen this version, so no number up to it may be used again.
  void NoteVersion(uint64_t version) { highest_ = std::max(highest_, version); }
  // The ranks are no longer the same: a new epoch, in which publishes are counted afresh.
  void Recount();
  // Fails the publish that is under way, if there is one.
  void Abort(const absl::Status& cause);
  // Keeps the board's upcoming plans in step with the ranks. Call it before Advance.
  void Replan();
  void Advance(Time now);

 private:
  enum class State { kIdle, kFilling, kDelivering };

  std::vector<Replica*> Live(Plans& plans) const;
  std::vector<Replica*> Behind(uint64_t version) const;
  // Those of them that are worth waiting for.
  std::vector<Replica*> AwakeBehind(uint64_t version) const;
  void Gather(Time now);
  absl::Status CheckAgreement();
  // An error if a group has too few replicas and waiting would not help, or `late`.
  absl::StatusOr<bool> HasQuorum(bool late) const;
  void Begin(Time now, bool base_changed);
  // source_plans.cc
  absl::Status SendPlans(const pb::OpenVersion& open);
  void Collect(Time now);
  // Takes why the AdamW detector has sent tensors of the attempt whole, if it has.
  void NoteUnmarked(const std::string& unmarked);
  void Deliver(Time now);
  void Return(const pb::Outcome& outcome);
  void AnswerWaits(Time now);
  std::vector<Replica*> Awaited(const pb::Call& wait, Time now);
  // Stops waiting for them, and names them.
  static std::string GiveUpOn(const std::vector<Replica*>& replicas);

  Board& board_;
  Replicas& replicas_;
  const Relays& relays_;
  const Post& post_;
  const std::function<void()> announce_;
  Team team_;
  Staging staging_{post_};
  uint64_t highest_ = 0;
  int64_t deltas_in_a_row_ = 0;
  int64_t unmarked_in_a_row_ = 0;
  std::optional<Time> publishing_since_;

  // Of the attempt.
  State state_ = State::kIdle;
  Commit attempt_;
  bool sampling_ = false;
  bool streamed_ = false;
  bool base_for_all_ = false;  // The base was staged, or will be served, for every live replica.
  // What only some replicas want, a frozen base or whole pieces beside marks, is not staged for them.
  bool wanted_streamed_ = false;
  bool wanted_only_ = false;  // Delivering is only for that.
  Time deadline_;
};

}  // namespace weightsync
