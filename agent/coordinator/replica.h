#pragma once

#include <string>

#include "agent/coordinator/checks.h"
#include "agent/coordinator/rank_group.h"
#include "agent/coordinator/sync_state.h"

namespace weightsync::coordinator {

// Runs one replica's rounds.
//
// clang-format off
//   State      Waits for                       Then
//   Idle       every rank's update, a version  Preparing if a rank is waking or fresh; Checking if the replica
//                                              holds the version; otherwise Writing. With no version, Proving
//                                              if the ranks' digests agree.
//   Proving    every rank's Done               Idle: with the digests' version, or to wait for another
//   Preparing  every rank's Done               Writing
//   Checking   every rank's Done               Writing if it found damage; otherwise as after Finishing
//   Writing    every rank's Done               Finishing; Stalled if a piece had no source, as from Checking
//   Stalled    a version or a serving trainer  Writing or Checking, on the newest version
//   Finishing  every rank's after_update, and  Writing, as an audit, if one is due or the last found a
//              its comparison in an audit      difference that may pass; otherwise Idle, and ready
// clang-format on
//
// A failure, a lost rank or a deadline leads from any state to Idle, and fails the call on every rank.
class Replica {
 public:
  // `announce` is called when its nodes are about to subscribe. They must first know from whom.
  Replica(const std::string& group, const std::string& name, uint64_t committed, Checks& checks,
          std::function<void()> announce, const Post& post);

  const std::string& group() const { return group_; }
  const std::string& name() const { return name_; }
  RankGroup& ranks() { return ranks_; }
  const RankGroup& ranks() const { return ranks_; }

  // The version of its last round that succeeded, or zero if its memory has been in doubt since.
  uint64_t held() const { return held_; }
  bool ready() const { return ready_; }
  // The version that its digests last proved, until its next round.
  uint64_t proved() const { return proved_; }
  // What it holds or, before its first round here, what all its ranks say that they hold.
  uint64_t reported() const;
  // Whether it has lacked a committed version for that long, and is not taking one now.
  bool BehindFor(Duration duration, Time now) const;
  std::optional<Time> behind_since() const { return behind_since_; }
  // Sets the activity and its detail. The state has its rank group already.
  void Describe(const SyncState& sync, pb::ReplicaState& state) const;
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
  // Whether it is stalled, or neither it nor its nodes' host copies have reached `last_full_version`.
  bool Lacks(uint64_t last_full_version) const {
    return state_ == State::kStalled || secured() < last_full_version;
  }
  bool AuditedAt(const Spec& spec, uint64_t version) const;
  // Whether it may lack the frozen weights of `commit`, or is to scramble them at that version.
  bool WantsFrozen(const Spec& spec, const Commit& commit) const;
  // The same for the pieces that marks apply to.
  bool WantsWhole(const Spec& spec, const Commit& commit) const;
  // Newer versions keep overwriting the one that it reads, so the trainer must let it finish this one.
  bool Starving() const;
  // Some rank has offloaded, and has not called update since.
  bool asleep() const;
  void NoteSecured(Member& member, const pb::Secured& secured, const SyncState& sync) const;
  // The version that each rank holds or, if it has offloaded, that its node's host copy does.
  uint64_t secured() const;
  bool Reached(uint64_t version) const {
    return asleep() ? secured() >= version : ready_ && held_ >= version;
  }

  // Until its next audit has ended, in whatever way.
  void RequestAudit() { audit_requested_ = true; }
  bool audit_requested() const { return audit_requested_; }
  const pb::AuditResult& last_audit() const { return last_audit_; }

  // A replica that has cost the trainer a timeout is not waited for until it next calls update.
  bool overdue() const { return overdue_; }
  void set_overdue(bool overdue) { overdue_ = overdue; }

  // Its ranks, or their layouts, are no longer the ones that were verified.
  void Invalidate();
  // Fails the round that is under way, if there is one.
  void Abort(const absl::Status& cause);
  // `trainer` is only described in errors.
  void Advance(const SyncState& sync, const RankGroup& trainer, Time now);

 private:
  enum class State { kIdle, kProving, kPreparing, kChecking, kWriting, kStalled, kFinishing };

  uint64_t least_version() const;
  bool AuditDue(const Spec& spec, uint64_t version) const;
  void Gather(const SyncState& sync, const RankGroup& trainer, Time now);
  // The version of the ranks' digests, if all have one and they agree.
  uint64_t DigestVersion() const;
  void ConcludeProof();
  void Begin(const SyncState& sync, const Commit& commit, bool prepare = false);
  // Whether the round may go on, given the ranks' samples.
  absl::Status JudgeSamples(const SyncState& sync);
  void Conclude(const SyncState& sync, Time now);
  // Every rank holds the version, and has run its hooks.
  void Proceed(const SyncState& sync, Time now);
  void BeginAudit(const SyncState& sync, bool last, Time now);
  void Succeed(pb::LastCheck::Result audit, const std::string& message);
  pb::LastCheck MakeCheck(pb::LastCheck::Result result, const std::string& message) const;
  void RecordCheck(pb::LastCheck::Result result, const std::string& message);
  void RecordAudit(pb::LastCheck::Result result, const std::string& message);

  std::string group_;
  std::string name_;
  Checks& checks_;
  const std::function<void()> announce_;
  RankGroup ranks_;
  uint64_t held_ = 0;
  uint64_t proved_ = 0;
  std::optional<Time> behind_since_;
  bool check_failed_ = false;
  uint64_t floor_;
  bool ready_ = false;
  bool overdue_ = false;
  bool failed_ = false;
  int64_t updates_ = 0;
  bool audit_requested_ = false;
  // Engines may call update in a loop, so only updates that take a new version count towards an audit. One
  // that fails does not count either, which leaves its audit due.
  int64_t versions_taken_ = 0;
  uint64_t last_taken_ = 0;
  pb::AuditResult last_audit_;

  // Of the update.
  State state_ = State::kIdle;
  Commit commit_;
  Time deadline_;
  uint64_t source_changes_ = 0;
  pb::Round round_;     // What all its rounds have in common.
  bool fresh_ = false;  // Some rank has had no update, so its own load shows whether its layout is right.
  int lost_versions_ = 0;
  pb::Applied::Missing missing_;
  std::optional<std::string> repaired_;
  std::vector<std::string> notes_;
  bool audit_next_ = false;
  std::optional<pb::Audit> audit_;
  // How the update will count its audit if a second one passes, and what the first found.
  std::optional<std::pair<pb::LastCheck::Result, std::string>> first_audit_;
};

// By group and name.
using Replicas = std::map<std::pair<std::string, std::string>, Replica>;

}  // namespace weightsync::coordinator
