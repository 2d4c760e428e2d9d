#pragma once

#include <string>

#include "agent/sync/coordinator/audit_schedule.h"
#include "agent/sync/coordinator/board.h"
#include "agent/sync/coordinator/checks.h"
#include "agent/sync/coordinator/relays.h"
#include "agent/sync/coordinator/team.h"

namespace weightsync {

// Runs one replica's rounds.
//
//   State      Waits for                          Then
//   Idle       every rank's update, and a version Applying; Proving if there is none, and the ranks have
//   receipts Proving    every rank's Done                  Idle: with the receipts' version, or to wait for
//   another Applying   every rank's Done                  Stalled if a piece had no source; Applying again if
//   a
//                                                 read-only round found damage, or it only woke or sampled;
//                                                 Finishing if it wrote;
//                                                 otherwise as after Finishing
//   Stalled    a new version or a serving trainer Applying, on the newest version
//   Finishing  every rank's after_update, and its Applying, as an audit, if one is due or the last found
//              comparison if this is an audit     a difference that may pass; otherwise Idle, and ready
//
// A failure, a lost rank or a deadline leads from any state to Idle, and fails the call on every rank.
class Replica {
 public:
  Replica(const std::string& group, const std::string& name, uint64_t committed, Checks& checks,
          Relays& relays, const Post& post);

  const std::string& group() const { return group_; }
  const std::string& name() const { return name_; }
  Team& team() { return team_; }
  const Team& team() const { return team_; }

  // The version of its last round that succeeded, or zero if its memory has been in doubt since.
  uint64_t held() const { return held_; }
  bool ready() const { return ready_; }
  // The version that its receipts last proved, until its next round.
  uint64_t kept() const { return kept_; }
  // The same or, before its first round here, what all its ranks say that they hold.
  uint64_t reported() const;
  // Whether it has lacked a committed version for that long, and is not taking one now.
  bool BehindFor(Duration duration, Time now) const;
  std::optional<Time> behind_since() const { return behind_since_; }
  // Sets the activity and its detail. The state has its team already. See roster.cc.
  void Describe(const Board& board, pb::ReplicaState& state) const;
  // It failed verification, and has not passed since.
  bool check_failed() const { return check_failed_; }
  // Its last round failed, or a check did. Waiting in vain for a version is no failure.
  bool failing() const { return failed_ || check_failed_; }
  // The deltas after this version may be of use to it.
  uint64_t floor() const { return floor_; }
  // The version that it is reading, or zero.
  uint64_t pinned() const;
  // Whether it is inside update, and will start on `version` as soon as that is committed.
  bool Awaits(uint64_t version) const;
  bool InUpdate(uint64_t version) const { return state_ != State::kIdle || Awaits(version); }
  // Whether it may lack the frozen base of `commit`, or is to scramble it at that version.
  bool WantsBase(const Spec& spec, const Commit& commit) const;
  // The same for the pieces that marks apply to.
  bool WantsWhole(const Spec& spec, const Commit& commit) const;

  // Some rank has offloaded, and has not called update since.
  bool asleep() const;
  void NoteSecured(Member& member, const pb::Secured& secured, const Board& board) const;
  // The version that each rank holds or, if it has offloaded, that its node's base does.
  uint64_t secured() const;

  // Until its next audit has ended, in whatever way.
  void RequestAudit() { schedule_.Request(); }
  bool audit_requested() const { return schedule_.requested(); }
  const pb::AuditResult& last_audit() const { return last_audit_; }

  // A replica that has cost the trainer a timeout is not waited for until it next calls update.
  bool overdue() const { return overdue_; }
  void set_overdue(bool overdue) { overdue_ = overdue; }

  // Its ranks, or their layouts, are no longer the ones that were verified.
  void Invalidate();
  // Fails the round that is under way, if there is one.
  void Abort(const absl::Status& cause);
  // `trainer` is only described in errors.
  void Advance(const Board& board, const Team& trainer, Time now);

 private:
  enum class State { kIdle, kProving, kApplying, kStalled, kFinishing };

  uint64_t least_version() const;
  // Whether it is stalled, or neither it nor its nodes' bases have reached `commit.base_version`.
  bool Lacks(const Commit& commit) const;
  bool AuditedAt(const Spec& spec, const Commit& commit) const;
  void Gather(const Board& board, const Team& trainer, Time now);
  // The version of the ranks' receipts, if all have one and they agree.
  uint64_t Receipted() const;
  void ConcludeProof();
  void Begin(const Board& board, const Commit& commit);
  // Whether the round may go on, given the ranks' samples.
  absl::Status JudgeSamples(const Board& board);
  void Conclude(const Board& board, Time now);
  // Every rank holds the version, and has run its hooks.
  void Proceed(const Board& board, Time now);
  void BeginAudit(const Board& board, bool last, Time now);
  void Succeed(pb::LastCheck::Result audit, const std::string& message);
  pb::LastCheck MakeCheck(pb::LastCheck::Result result, const std::string& message) const;
  void RecordCheck(pb::LastCheck::Result result, const std::string& message);
  void RecordAudit(pb::LastCheck::Result result, const std::string& message);

  std::string group_;
  std::string name_;
  Checks& checks_;
  Relays& relays_;
  Team team_;
  uint64_t held_ = 0;
  uint64_t kept_ = 0;
  std::optional<Time> behind_since_;
  bool check_failed_ = false;
  uint64_t floor_;
  bool ready_ = false;
  bool overdue_ = false;
  bool failed_ = false;
  int64_t updates_ = 0;
  AuditSchedule schedule_;
  pb::AuditResult last_audit_;

  // Of the round.
  State state_ = State::kIdle;
  Commit commit_;
  Time deadline_;
  uint64_t supply_ = 0;
  bool wake_ = false;
  bool sample_ = false;
  bool unsampled_ = false;  // Its own load could not be judged.
  bool write_ = false;
  bool verify_ = false;
  bool halt_ = false;
  std::string missing_;
  std::string repaired_;
  bool audit_next_ = false;
  std::optional<pb::Audit> audit_;
  // How the update will count its audit if a second one passes, and what the first found.
  std::optional<std::pair<pb::LastCheck::Result, std::string>> first_audit_;
};

}  // namespace weightsync
