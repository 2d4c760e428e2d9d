#include "agent/coordinator/replica.h"

#include <set>

#include "absl/strings/ascii.h"
#include "agent/plan/messages.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::coordinator {
namespace {

constexpr int kFindingsShown = 4;

// The worst of the ranks' findings, with the words of the first few that share it.
pb::Finding WorstFinding(const RankGroup& ranks) {
  pb::Finding worst;
  int shown = 0;
  for (const auto& [rank, member] : ranks.members()) {
    if (!member.done || member.done->finding().kind() < worst.kind()) continue;
    const pb::Finding& finding = member.done->finding();
    if (finding.kind() > worst.kind() || worst.message().empty()) {
      worst = finding;
      shown = 1;
    } else if (finding.kind() != pb::Finding::MATCHED && ++shown <= kFindingsShown) {
      absl::StrAppend(worst.mutable_message(), "\nAlso, ", finding.message());
    }
  }
  if (shown > kFindingsShown)
    absl::StrAppend(worst.mutable_message(), "\nAnd ", Counted(shown - kFindingsShown, "more rank"), ".");
  return worst;
}

uint64_t NodesKey(const pb::CommitRecord& record) {
  uint64_t key = 0;
  for (const std::string& node : record.nodes()) key = plan::HashText(node, key);
  for (const uint32_t node : record.node_of_rank()) key = plan::Fold(key, node);
  return key;
}

}  // namespace

Replica::Replica(const std::string& group, const std::string& name, uint64_t committed, Checks& checks,
                 std::function<void()> announce, const Post& post)
    : group_(group),
      name_(name),
      checks_(checks),
      announce_(std::move(announce)),
      ranks_("replica " + Quoted(group + "/" + name), pb::Call::UPDATE, post),
      floor_(committed) {}

uint64_t Replica::least_version() const {
  uint64_t least = 0;
  for (const auto& [rank, member] : ranks_.members()) {
    if (ranks_.InJointCall(member)) least = std::max(least, member.call->version());
  }
  return least;
}

bool Replica::Awaits(uint64_t version) const {
  return state_ == State::kStalled ||
         (state_ == State::kIdle && ranks_.all_called() && least_version() <= version);
}

uint64_t Replica::reported() const {
  if (held_ != 0 || !ranks_.complete()) return held_;
  const uint64_t first = ranks_.members().begin()->second.holds;
  return ranks_.AllOf([&](const Member& member) { return member.holds == first; }) ? first : 0;
}

bool Replica::BehindFor(Duration duration, Time now) const {
  return behind_since_ && now - *behind_since_ >= duration &&
         (state_ == State::kIdle || state_ == State::kStalled);
}

uint64_t Replica::pinned() const {
  const bool reading = state_ == State::kPreparing || state_ == State::kChecking ||
                       state_ == State::kWriting || (state_ == State::kFinishing && (audit_next_ || audit_));
  return reading ? commit_.version() : 0;
}

uint64_t Replica::secured() const {
  uint64_t least = UINT64_MAX;
  for (const auto& [rank, member] : ranks_.members())
    least = std::min(least, member.offloaded ? member.secured : member.holds);
  return least;
}

bool Replica::AuditDue(const Spec& spec, uint64_t version) const {
  const bool counts = spec.audit == Spec::Audit::kPeriodic && version != last_taken_;
  return audit_requested_ || (counts && (versions_taken_ + 1) % spec.audit_every == 0);
}

bool Replica::AuditedAt(const Spec& spec, uint64_t version) const {
  return (state_ != State::kIdle && (audit_next_ || audit_)) || AuditDue(spec, version);
}

bool Replica::WantsFrozen(const Spec& spec, const Commit& commit) const {
  return commit.has_frozen() && (Lacks(commit.record.last_full_version()) ||
                                 (AuditedAt(spec, commit.version()) && !spec.audits_adapter_only()));
}

bool Replica::WantsWhole(const Spec& spec, const Commit& commit) const {
  return commit.from_marks() &&
         (Lacks(commit.record.last_full_version()) || AuditedAt(spec, commit.version()));
}

// A joiner often loses one version through nobody's fault, as the trainer had no deltas in its layout yet.
bool Replica::Starving() const { return pinned() != 0 && lost_versions_ >= (missing_.has_refusal() ? 1 : 2); }

void Replica::Describe(const SyncState& sync, pb::ReplicaState& state) const {
  const auto set = [&](pb::ReplicaState::Activity activity, const std::string& detail) {
    state.set_activity(activity);
    state.set_detail(detail);
  };
  if (!ranks_.complete()) return set(pb::ReplicaState::INCOMPLETE, state.rank_group().absent());
  if (!state.rank_group().refusal().empty())
    return set(pb::ReplicaState::REFUSED, state.rank_group().refusal());
  if (state_ == State::kStalled) return set(pb::ReplicaState::STARVED, "no node holds " + missing_.what());
  if (state_ != State::kIdle)
    return set(pb::ReplicaState::UPDATING, ranks_.all_done() ? "" : ranks_.Unfinished(": still at work"));
  if (asleep()) return set(pb::ReplicaState::OFFLOADED, "");
  // A rank that has joined again after a cut-off update shows only that it once had a version.
  const bool lost = ranks_.AnyOf([](const Member& member) { return member.seen != 0 && member.holds == 0; });
  state.set_in_doubt((failing() || lost) && !ranks_.first_call());
  if (failing()) return set(pb::ReplicaState::FAILED, ranks_.failure());
  const bool current = state.version() != 0 && state.version() >= sync.committed();
  if (current) return set(pb::ReplicaState::CURRENT, "");
  if (!ranks_.first_call()) return set(pb::ReplicaState::IDLE, "it is not calling update");
  set(pb::ReplicaState::WAITING,
      ranks_.all_called() ? absl::StrCat("for version ", std::max(least_version(), sync.committed() + 1))
                          : ranks_.Awaited("update"));
}

bool Replica::asleep() const {
  return ranks_.AnyOf([&](const Member& member) { return member.offloaded && !ranks_.InJointCall(member); });
}

void Replica::NoteSecured(Member& member, const pb::Secured& secured, const SyncState& sync) const {
  // A slow node may try a version that is gone. It still needs the deltas to the newest.
  if (!secured.reached() && secured.version() < sync.committed()) return;
  // Its host copy follows the plan of its last round.
  const bool same_plan = sync.commit && sync.commit->plans == commit_.plans &&
                         NodesKey(sync.commit->record) == NodesKey(commit_.record);
  if (member.offloaded) member.secured = same_plan && secured.reached() ? secured.version() : 0;
}

pb::LastCheck Replica::MakeCheck(pb::LastCheck::Result result, const std::string& message) const {
  pb::LastCheck check;
  check.set_version(commit_.version());
  check.set_result(result);
  check.set_replica(group_ + "/" + name_);
  check.set_message(message);
  return check;
}

void Replica::RecordCheck(pb::LastCheck::Result result, const std::string& message) {
  check_failed_ = result == pb::LastCheck::FAILED;
  checks_.Record(MakeCheck(result, message));
}

void Replica::RecordAudit(pb::LastCheck::Result result, const std::string& message) {
  audit_requested_ = false;
  checks_.RecordAudit(MakeCheck(result, message));
  last_audit_.set_group(group_);
  last_audit_.set_replica(name_);
  last_audit_.set_result(absl::AsciiStrToLower(pb::LastCheck::Result_Name(result)));
  last_audit_.set_version(commit_.version());
  last_audit_.set_message(message);
}

void Replica::Invalidate() {
  held_ = proved_ = 0;
  ready_ = false;
}

void Replica::Abort(const absl::Status& cause) {
  if (state_ == State::kIdle) return;
  state_ = State::kIdle;
  failed_ = true;
  for (auto& [rank, member] : ranks_.members()) member.holds = member.secured = 0;
  const std::string message(cause.message());
  if (absl::IsDataLoss(cause)) RecordCheck(pb::LastCheck::FAILED, message);
  if (audit_ || audit_next_)
    RecordAudit(absl::IsDataLoss(cause) ? pb::LastCheck::FAILED : pb::LastCheck::SKIPPED, message);
  Invalidate();
  ranks_.FailAll(cause);
}

void Replica::Advance(const SyncState& sync, const RankGroup& trainer, Time now) {
  behind_since_ =
      reported() < sync.committed() && !asleep() ? std::optional(behind_since_.value_or(now)) : std::nullopt;
  if (asleep() && sync.commit) {
    // Its host copies need the deltas that they lack. An engine's own backup can use the last ones too.
    const uint64_t previous = sync.commit->record.previous();
    floor_ = std::max(floor_, secured() == 0 ? previous : std::min(secured(), previous));
  }
  if (state_ == State::kProving && ranks_.all_done()) ConcludeProof();
  if (state_ == State::kIdle) return Gather(sync, trainer, now);
  if (state_ != State::kStalled && ranks_.all_done()) Conclude(sync, now);
  if (state_ == State::kStalled && sync.commit && sync.source_changes != source_changes_) {
    lost_versions_ += sync.committed() != commit_.version() ? 1 : 0;
    Begin(sync, *sync.commit);
  }
  if (state_ == State::kIdle || now < deadline_) return;
  const std::string cause = missing_.has_refusal() ? kShortOfMemory + missing_.refusal() : "";
  if (state_ == State::kStalled) {
    Abort(Timeout(ranks_.name(), " waited ", ToString(sync.spec.timeout),
                  " for the trainer to serve version ", commit_.version(), ", because no node holds ",
                  missing_.what(),
                  ". The trainer serves inside publish, wait and serving, until its weights change.", cause));
  } else if (now >= deadline_ + kGrace) {
    Abort(Timeout(ranks_.Unfinished(), " its update within ", ToString(sync.spec.timeout), ".", cause));
  }
}

void Replica::Gather(const SyncState& sync, const RankGroup& trainer, Time now) {
  if (!ranks_.Gather("update", sync.spec.timeout, now)) return;
  const bool late = ranks_.Late(sync.spec.timeout, now);
  fresh_ = false;
  bool spare = false;
  bool synced = false;
  bool waking = false;
  for (const auto& [rank, member] : ranks_.members()) {
    if (!member.call) continue;
    fresh_ |= member.call->fresh();
    spare |= member.call->spare();
    synced |= member.call->has_digest();
    waking |= member.call->offloaded();
    if (member.call->fatal_error().empty()) continue;
    const std::string fatal_error = member.call->fatal_error();
    RecordCheck(pb::LastCheck::FAILED, fatal_error);
    if (audit_requested_) RecordAudit(pb::LastCheck::FAILED, fatal_error);
    Invalidate();
    return ranks_.FailAll(CheckError(fatal_error));
  }

  missing_.Clear();
  const uint64_t least = least_version();
  // A new coordinator may have committed a low number before it heard of this replica's last.
  const bool behind = ranks_.AnyOf([&](const Member& member) { return member.seen > sync.committed(); });
  const Commit* commit = sync.commit && sync.committed() >= least && !behind ? &*sync.commit : nullptr;
  // A layout that cannot work is refused now, and not after a wait for the version.
  if (Plans* plans = commit != nullptr ? commit->plans.get() : sync.upcoming.get()) {
    if (const auto plan = plans->For(ranks_); !plan.ok()) return ranks_.FailAll(plan.status());
  }
  if (commit != nullptr) {
    const int64_t every = sync.spec.verify_every;
    audit_.reset();
    first_audit_.reset();
    if (fresh_ && sync.spec.audit == Spec::Audit::kStartup) audit_.emplace().set_kind(pb::Audit::STARTUP);
    audit_next_ = !audit_ && AuditDue(sync.spec, commit->version());
    // An audit is of a verified version, whatever verifyEvery says.
    round_.set_verify((every != 0 && (++updates_ % every == 0 || failed_)) || audit_ || audit_next_ ||
                      waking);
    round_.set_halt(sync.spec.on_failure == Spec::OnFailure::kHalt);
    notes_.clear();
    if (fresh_ && commit->plans->samples() == nullptr) {
      fresh_ = false;
      notes_.emplace_back(
          "The engine's layout was not checked for swapped shards, as the coordinator has restarted since "
          "the last publish.");
    }
    lost_versions_ = 0;
    repaired_.reset();
    deadline_ = now + sync.spec.timeout;
    ready_ &= !spare;
    Begin(sync, *commit, /*prepare=*/waking || fresh_);
  } else if (sync.recovering && !late) {
    return;
  } else if (!waking && !spare && DigestVersion() >= std::max<uint64_t>(least, 1)) {
    state_ = State::kProving;
    deadline_ = now + sync.spec.timeout;
    audit_.reset();
    audit_next_ = false;
    ranks_.TellAll(&pb::Directive::mutable_prove);
  } else if (least == 0 && !synced) {
    for (auto& [rank, member] : ranks_.members()) member.offloaded = false;
    pb::Outcome none;
    if (waking) none.set_kind(pb::Outcome::WAKE);
    ranks_.AnswerAll(none);
  } else if (late) {
    ranks_.FailAll(Timeout(ranks_.name(), " waited ", ToString(sync.spec.timeout), " for version ",
                           std::max<uint64_t>(least, 1), ", and the newest is ", sync.committed(), ": ",
                           trainer.Awaited("publish"), "."));
  }
}

uint64_t Replica::DigestVersion() const {
  std::set<uint64_t> versions;
  for (const auto& [rank, member] : ranks_.members())
    versions.insert(member.call ? std::min(member.call->digest().version(), member.seen) : 0);
  return versions.size() == 1 ? *versions.begin() : 0;
}

// `held_` and `ready_` are not set: this coordinator may be about to give the number to other weights.
void Replica::ConcludeProof() {
  state_ = State::kIdle;
  pb::Outcome outcome;
  outcome.set_kind(pb::Outcome::PROVED);
  outcome.set_version(DigestVersion());
  const bool dirty =
      ranks_.AnyOf([](const Member& member) { return !member.done || member.done->applied().has_dirty(); });
  for (auto& [rank, member] : ranks_.members()) {
    member.holds = dirty ? 0 : outcome.version();
    if (!member.call) continue;
    if (member.call->digest().has_step()) outcome.set_step(member.call->digest().step());
    member.call->mutable_digest()->set_version(0);
  }
  if (dirty) return Invalidate();
  proved_ = outcome.version();
  ranks_.AnswerAll(outcome);
}

void Replica::Begin(const SyncState& sync, const Commit& commit, bool prepare) {
  commit_ = commit;
  const pb::CommitRecord& record = commit_.record;
  const bool writes = prepare || !ready_ || held_ != record.version() || audit_;
  const bool resends =
      record.plan().changes() == pb::PublishPlan::RESEND && held_ != 0 && held_ != record.version();
  state_ = prepare ? State::kPreparing : writes ? State::kWriting : State::kChecking;
  proved_ = 0;
  source_changes_ = sync.source_changes;
  const absl::StatusOr<const plan::ReplicaPlan*> plan = commit_.plans->For(ranks_);
  if (!plan.ok()) return Abort(plan.status());
  ready_ &= !writes;

  pb::Directive common;
  pb::Round& round = *common.mutable_round() = round_;
  round.set_version(record.version());
  round.set_incarnation(record.incarnation());
  round.set_mode(prepare   ? pb::Round::PREPARE
                 : resends ? pb::Round::RESEND
                 : writes  ? pb::Round::WRITE
                           : pb::Round::CHECK);
  round.set_plan_key(plan::Fold(
      plan::Fold(plan::Fold(sync.incarnation, record.plans_key()), ranks_.layout_hash()), NodesKey(record)));
  round.set_adapter(record.adapter());
  if (audit_ && !prepare) {
    audit_->set_untrained(record.has_step() && record.step() == 0);
    audit_->set_adapter_only(sync.spec.audits_adapter_only());
    *round.mutable_audit() = *audit_;
  }
  for (auto& [rank, member] : ranks_.members()) {
    pb::Directive directive = common;
    if (std::exchange(member.plan_sent, round.plan_key()) != round.plan_key())
      *directive.mutable_round()->mutable_plan() = plan::PlanEngine(**plan, rank, record);
    ranks_.Tell(member, std::move(directive));
  }
}

absl::Status Replica::JudgeSamples(const SyncState& sync) {
  Plans& plans = *commit_.plans;
  ASSIGN_OR_RETURN(const plan::ReplicaPlan* plan, plans.For(ranks_));
  const std::string misplaced =
      plans.samples()->FindMisplaced(*plan, ranks_.answers(&pb::Done::samples), sync.spec.skip);
  if (misplaced.empty()) return absl::OkStatus();
  plans.WantSamples();  // The trainer may have moved its own tensors about since the last.
  const std::string message = absl::StrCat(
      ranks_.name(), " holds the trainer's ", misplaced,
      ". Check which memory each name is registered with, at which offset, and in which order of axes. If "
      "the layout is right and the memory holds these values by chance, clear it first, or list the names "
      "in spec.checker.skip.");
  // A start-up audit names every tensor that differs, and then puts the engine's own load back.
  if (!audit_) return CheckError(message, " Nothing was written.");
  audit_->set_misplaced(message);
  return absl::OkStatus();
}

void Replica::Conclude(const SyncState& sync, Time now) {
  if (state_ == State::kFinishing) return Proceed(sync, now);
  if (state_ == State::kPreparing) {
    if (const absl::Status placed = fresh_ ? JudgeSamples(sync) : absl::OkStatus(); !placed.ok())
      return Abort(placed);
    return Begin(sync, Commit(commit_));
  }
  const bool wrote = state_ == State::kWriting;
  bool dirty = false;
  for (const pb::Applied* applied : ranks_.answers(&pb::Done::applied)) {
    dirty |= applied->has_dirty();
    if (!repaired_ && applied->has_repaired()) repaired_ = applied->repaired();
    if (!applied->has_missing()) continue;
    missing_.MergeFrom(applied->missing());
    state_ = State::kStalled;
  }
  ready_ &= !dirty;
  if (state_ == State::kStalled) return;
  if (dirty) return Begin(sync, sync.commit.value_or(commit_));
  if (!wrote) return Proceed(sync, now);
  state_ = State::kFinishing;
  ranks_.TellAll(&pb::Directive::mutable_finish);
}

void Replica::Proceed(const SyncState& sync, Time now) {
  if (std::exchange(audit_next_, false)) return BeginAudit(sync, /*last=*/round_.halt(), now);
  if (!audit_) return Succeed(pb::LastCheck::PASSED, "");

  const pb::Finding finding = WorstFinding(ranks_);
  const bool startup = audit_->kind() == pb::Audit::STARTUP;
  if (finding.kind() == pb::Finding::FAILED) {
    return Abort(CheckError("the ", startup ? "start-up " : "", "audit of version ", commit_.version(),
                            " failed: ", finding.message()));
  }
  if (finding.kind() == pb::Finding::DIFFERED) {
    first_audit_ = {startup ? pb::LastCheck::UNPROVEN : pb::LastCheck::REPAIRED,
                    (startup ? "The layout is unproven, as the engine did not start from the trainer's "
                               "weights, and only the synced version passed the audit: "
                             : "The audit passed only at its second try: ") +
                        finding.message()};
    return BeginAudit(sync, /*last=*/true, now);
  }
  if (finding.kind() == pb::Finding::SKIPPED)
    return Succeed(pb::LastCheck::SKIPPED, "The audit was skipped: " + finding.message());
  const auto [result, message] = first_audit_.value_or(std::pair(pb::LastCheck::PASSED, finding.message()));
  Succeed(result, message);
}

void Replica::BeginAudit(const SyncState& sync, bool last, Time now) {
  audit_.emplace().set_last(last);
  deadline_ = now + sync.spec.timeout;
  Begin(sync, Commit(commit_));
}

void Replica::Succeed(pb::LastCheck::Result audit, const std::string& message) {
  state_ = State::kIdle;
  floor_ = held_ = commit_.version();
  ready_ = true;
  failed_ = false;
  overdue_ = false;
  behind_since_.reset();
  bool subscribes = false;
  for (auto& [rank, member] : ranks_.members()) {
    subscribes |= !member.following || member.offloaded;
    member.holds = held_;
    member.offloaded = false;
    member.following = true;
  }
  if (repaired_) {
    RecordCheck(pb::LastCheck::REPAIRED, *repaired_ + " failed verification, and was sent again.");
  } else if (round_.verify()) {
    RecordCheck(pb::LastCheck::PASSED, "");
  }
  if (std::exchange(last_taken_, held_) != held_) ++versions_taken_;
  pb::Outcome outcome = commit_.ToOutcome();
  outcome.mutable_notes()->Add(notes_.begin(), notes_.end());
  if (audit_) {
    RecordAudit(audit, message);
    outcome.set_audit(last_audit_.result());
    outcome.set_audit_message(message);
  }
  if (subscribes) announce_();
  ranks_.AnswerAll(outcome);
}

}  // namespace weightsync::coordinator
