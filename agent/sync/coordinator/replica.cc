#include "agent/sync/coordinator/replica.h"

#include <set>

#include "absl/strings/ascii.h"
#include "agent/plan/messages.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

constexpr int kFindingsShown = 4;

// The worst of the ranks' findings, with the words of the first few that share it.
pb::Finding WorstFinding(const Team& team) {
  pb::Finding worst;
  int ranks = 0;
  for (const auto& [rank, member] : team.members()) {
    if (!member.done || member.done->finding().kind() < worst.kind()) continue;
    const pb::Finding& finding = member.done->finding();
    if (finding.kind() > worst.kind() || worst.message().empty()) {
      worst = finding;
      ranks = 1;
    } else if (finding.kind() != pb::Finding::MATCHED && ++ranks <= kFindingsShown) {
      absl::StrAppend(worst.mutable_message(), "\nAlso, ", finding.message());
    }
  }
  if (ranks > kFindingsShown)
    absl::StrAppend(worst.mutable_message(), "\nAnd ", Counted(ranks - kFindingsShown, "more rank"), ".");
  return worst;
}

}  // namespace

Replica::Replica(const std::string& group, const std::string& name, uint64_t committed, Checks& checks,
                 Relays& relays, const Post& post)
    : group_(group),
      name_(name),
      checks_(checks),
      relays_(relays),
      team_("replica " + Quoted(group + "/" + name), pb::Call::UPDATE, post),
      floor_(committed) {}

uint64_t Replica::least_version() const {
  uint64_t least = 0;
  for (const auto& [rank, member] : team_.members()) {
    if (team_.InJointCall(member)) least = std::max(least, member.call->version());
  }
  return least;
}

bool Replica::Awaits(uint64_t version) const {
  return state_ == State::kStalled ||
         (state_ == State::kIdle && team_.all_called() && least_version() <= version);
}

uint64_t Replica::reported() const {
  if (held_ != 0 || !team_.complete()) return held_;
  const uint64_t first = team_.members().begin()->second.holds;
  return std::ranges::all_of(team_.members(), [&](const auto& entry) { return entry.second.holds == first; })
             ? first
             : 0;
}

bool Replica::BehindFor(Duration duration, Time now) const {
  return behind_since_ && now - *behind_since_ >= duration &&
         (state_ == State::kIdle || state_ == State::kStalled);
}

uint64_t Replica::pinned() const {
  const bool reading = state_ == State::kApplying || (state_ == State::kFinishing && (audit_next_ || audit_));
  return reading ? commit_.version : 0;
}

uint64_t Replica::secured() const {
  uint64_t least = UINT64_MAX;
  for (const auto& [rank, member] : team_.members())
    least = std::min(least, member.offloaded ? member.secured : member.holds);
  return least;
}

bool Replica::Lacks(const Commit& commit) const {
  return state_ == State::kStalled || secured() < commit.base_version;
}

bool Replica::AuditedAt(const Spec& spec, const Commit& commit) const {
  return (state_ != State::kIdle && (audit_next_ || audit_)) || schedule_.DueAt(spec, commit.version);
}

bool Replica::WantsBase(const Spec& spec, const Commit& commit) const {
  return commit.frozen && (Lacks(commit) || (AuditedAt(spec, commit) && !spec.audits_adapter_only()));
}

bool Replica::WantsWhole(const Spec& spec, const Commit& commit) const {
  return commit.marked && (Lacks(commit) || AuditedAt(spec, commit));
}

bool Replica::asleep() const {
  return std::ranges::any_of(team_.members(), [&](const auto& entry) {
    return entry.second.offloaded && !team_.InJointCall(entry.second);
  });
}

void Replica::NoteSecured(Member& member, const pb::Secured& secured, const Board& board) const {
  // A slow node may try a version that is gone. It still needs the deltas to the newest.
  if (!secured.reached() && secured.version() < board.committed()) return;
  // Its base follows the plan of its last round.
  const bool same_plan =
      board.commit && board.commit->plans == commit_.plans && board.commit->nodes == commit_.nodes;
  if (member.offloaded) member.secured = same_plan && secured.reached() ? secured.version() : 0;
}

pb::LastCheck Replica::MakeCheck(pb::LastCheck::Result result, const std::string& message) const {
  pb::LastCheck check;
  check.set_version(commit_.version);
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
  schedule_.NoteAudited();
  checks_.RecordAudit(MakeCheck(result, message));
  last_audit_.set_group(group_);
  last_audit_.set_replica(name_);
  last_audit_.set_result(absl::AsciiStrToLower(pb::LastCheck::Result_Name(result)));
  last_audit_.set_version(commit_.version);
  last_audit_.set_message(message);
}

void Replica::Invalidate() {
  held_ = kept_ = 0;
  ready_ = false;
}

void Replica::Abort(const absl::Status& cause) {
  if (state_ == State::kIdle) return;
  state_ = State::kIdle;
  failed_ = true;
  for (auto& [rank, member] : team_.members()) member.holds = member.secured = 0;
  const std::string message(cause.message());
  if (absl::IsDataLoss(cause)) RecordCheck(pb::LastCheck::FAILED, message);
  if (audit_ || audit_next_)
    RecordAudit(absl::IsDataLoss(cause) ? pb::LastCheck::FAILED : pb::LastCheck::SKIPPED, message);
  Invalidate();
  team_.FailAll(cause);
}

void Replica::Advance(const Board& board, const Team& trainer, Time now) {
  behind_since_ =
      reported() < board.committed() && !asleep() ? std::optional(behind_since_.value_or(now)) : std::nullopt;
  if (asleep() && board.commit) {
    // Its bases need the deltas that they have not taken. The last are also of use to an engine's own backup.
    const uint64_t previous = board.commit->previous;
    floor_ = std::max(floor_, secured() == 0 ? previous : std::min(secured(), previous));
  }
  if (state_ == State::kProving && team_.all_done()) ConcludeProof();
  if (state_ == State::kIdle) return Gather(board, trainer, now);
  if (state_ != State::kStalled && team_.all_done()) Conclude(board, now);
  if (state_ == State::kStalled && board.commit && board.supply != supply_) Begin(board, *board.commit);
  if (state_ == State::kStalled && now >= deadline_) {
    Abort(Timeout(team_.name(), " waited ", ToString(board.spec.timeout),
                  " for the trainer to serve version ", commit_.version, ", because no node holds ", missing_,
                  ". The trainer serves inside publish, wait and serving, until its weights change."));
  }
  if (state_ != State::kIdle && now >= deadline_ + kGrace) {
    Abort(Timeout(team_.Unfinished(), " its update within ", ToString(board.spec.timeout), "."));
  }
}

void Replica::Gather(const Board& board, const Team& trainer, Time now) {
  const std::optional<Time> first = team_.first_call();
  if (!first) return;
  const bool late = now >= *first + board.spec.timeout;
  if (!team_.all_called()) {
    if (late) team_.FailAll(Timeout(team_.Awaited("update"), " within ", ToString(board.spec.timeout), "."));
    return;
  }
  team_.FormCohort();
  bool fresh = false;
  bool spare = false;
  bool synced = false;
  wake_ = false;
  for (const auto& [rank, member] : team_.members()) {
    if (!member.call) continue;
    fresh |= member.call->fresh();
    spare |= member.call->spare();
    synced |= member.call->has_receipt();
    wake_ |= member.call->offloaded();
    if (member.call->doubt().empty()) continue;
    const std::string doubt = member.call->doubt();
    RecordCheck(pb::LastCheck::FAILED, doubt);
    if (schedule_.requested()) RecordAudit(pb::LastCheck::FAILED, doubt);
    Invalidate();
    return team_.FailAll(CheckError(doubt));
  }

  // A layout that cannot work is refused now, and not after a wait for the version.
  const uint64_t least = least_version();
  // A new coordinator may have committed a low number before it heard of this replica's last.
  uint64_t seen = 0;
  for (const auto& [rank, member] : team_.members()) seen = std::max(seen, member.seen);
  const Commit* commit =
      board.commit && board.commit->version >= std::max(least, seen) ? &*board.commit : nullptr;
  if (Plans* plans = commit != nullptr ? commit->plans.get() : board.upcoming.get()) {
    if (const auto plan = plans->For(team_); !plan.ok()) return team_.FailAll(plan.status());
  }
  if (commit != nullptr) {
    const int64_t every = board.spec.verify_every;
    audit_.reset();
    first_audit_.reset();
    if (fresh && board.spec.audit == Spec::Audit::kStartup) audit_.emplace().set_kind(pb::Audit::STARTUP);
    audit_next_ = !audit_ && schedule_.DueAt(board.spec, commit->version);
    // An audit is of a verified version, whatever verifyEvery says.
    verify_ = (every != 0 && (++updates_ % every == 0 || failed_)) || audit_ || audit_next_ || wake_;
    sample_ = fresh && commit->plans->samples() != nullptr;
    unsampled_ = fresh && !sample_;
    write_ = wake_ || spare || sample_;
    halt_ = board.spec.on_failure == Spec::OnFailure::kHalt;
    repaired_.clear();
    deadline_ = now + board.spec.timeout;
    Begin(board, *commit);
  } else if (board.recovering && !late) {
    return;
  } else if (!wake_ && !spare && Receipted() >= std::max<uint64_t>(least, 1)) {
    state_ = State::kProving;
    deadline_ = now + board.spec.timeout;
    audit_.reset();
    audit_next_ = false;
    pb::Directive prove;
    prove.mutable_prove();
    for (auto& [rank, member] : team_.members()) team_.Tell(member, prove);
  } else if (least == 0 && !synced) {
    for (auto& [rank, member] : team_.members()) member.offloaded = false;
    pb::Outcome none;
    none.set_wake(wake_);
    team_.AnswerAll(none);
  } else if (late) {
    team_.FailAll(Timeout(team_.name(), " waited ", ToString(board.spec.timeout), " for version ",
                          std::max<uint64_t>(least, 1), ", and the newest is ", board.committed(), ": ",
                          trainer.Awaited("publish"), "."));
  }
}

uint64_t Replica::Receipted() const {
  std::set<uint64_t> versions;
  for (const auto& [rank, member] : team_.members())
    versions.insert(member.call ? std::min(member.call->receipt().version(), member.seen) : 0);
  return versions.size() == 1 ? *versions.begin() : 0;
}

// `held_` and `ready_` are not set: this coordinator may be about to give the number to other weights.
void Replica::ConcludeProof() {
  state_ = State::kIdle;
  pb::Outcome outcome;
  outcome.set_kept(true);
  outcome.set_version(Receipted());
  const bool dirty = std::ranges::any_of(
      team_.members(), [](const auto& entry) { return !entry.second.done || entry.second.done->dirty(); });
  for (auto& [rank, member] : team_.members()) {
    member.holds = dirty ? 0 : outcome.version();
    if (!member.call) continue;
    if (member.call->receipt().has_step()) outcome.set_step(member.call->receipt().step());
    member.call->mutable_receipt()->set_version(0);
  }
  if (dirty) return Invalidate();
  kept_ = outcome.version();
  team_.AnswerAll(outcome);
}

void Replica::Begin(const Board& board, const Commit& commit) {
  state_ = State::kApplying;
  commit_ = commit;
  kept_ = 0;
  supply_ = board.supply;
  const absl::StatusOr<const ReplicaPlan*> plan = commit_.plans->For(team_);
  if (!plan.ok()) return Abort(plan.status());
  write_ |= !ready_ || held_ != commit_.version || audit_;
  if (audit_) {
    audit_->set_untrained(commit_.step == 0);
    audit_->set_adapter_only(board.spec.audits_adapter_only());
  }
  ready_ &= !write_;

  uint64_t key = Fold(Fold(board.incarnation, commit_.plans->key()), team_.layout_hash());
  for (const std::string& node : commit_.nodes) key = Fold(key, HashText(node));
  for (auto& [rank, member] : team_.members()) {
    pb::Directive directive;
    pb::Round& round = *directive.mutable_round();
    round.set_version(commit_.version);
    if (std::exchange(member.plan_sent, key) != key)
      SetSinkPlan(PlanSink(**plan, rank, commit_.nodes), round);
    round.set_plan_key(key);
    round.set_write(write_);
    round.set_verify(verify_);
    round.set_halt(halt_);
    round.set_wake(wake_);
    round.set_sample(sample_);
    round.set_adapter(commit_.adapter);
    if (audit_ && !wake_ && !sample_) *round.mutable_audit() = *audit_;
    round.set_whole(commit_.whole && held_ != 0 && held_ != commit_.version);
    if (!wake_ && !sample_) relays_.Route(*this, member, commit_.version, round);
    team_.Tell(member, std::move(directive));
  }
}

absl::Status Replica::JudgeSamples(const Board& board) {
  Plans& plans = *commit_.plans;
  const std::string misplaced =
      plans.samples()->FindMisplaced(team_.layouts(), team_.samples(), board.spec.skip);
  if (misplaced.empty()) return absl::OkStatus();
  plans.WantSamples();  // The trainer may have moved its own tensors about since the last.
  const std::string message = absl::StrCat(
      team_.name(), " holds the trainer's ", misplaced,
      ". Check which memory each name is registered with, at which offset, and in which order of axes. If "
      "the layout is right "
      "and the memory holds these values by chance, clear it first, or list the names in spec.checker.skip.");
  // A start-up audit names every tensor that differs, and then puts the engine's own load back.
  if (!audit_) return CheckError(message, " Nothing was written.");
  audit_->set_misplaced(message);
  return absl::OkStatus();
}

void Replica::Conclude(const Board& board, Time now) {
  if (state_ == State::kFinishing) return Proceed(board, now);
  bool dirty = std::exchange(wake_, false);
  if (std::exchange(sample_, false)) {
    if (const absl::Status placed = JudgeSamples(board); !placed.ok()) return Abort(placed);
    if (!dirty) return Begin(board, Commit(commit_));
  }
  for (const auto& [rank, member] : team_.members()) {
    if (!member.done) continue;
    dirty |= member.done->dirty();
    if (repaired_.empty()) repaired_ = member.done->repaired();
    if (!member.done->missing().empty()) {
      missing_ = member.done->missing();
      state_ = State::kStalled;
    }
  }
  write_ |= dirty;
  ready_ &= !dirty;
  if (state_ == State::kStalled) return;
  if (dirty) return Begin(board, board.commit.value_or(commit_));
  if (!write_) return Proceed(board, now);
  state_ = State::kFinishing;
  pb::Directive finish;
  finish.mutable_finish();
  for (auto& [rank, member] : team_.members()) team_.Tell(member, finish);
}

void Replica::Proceed(const Board& board, Time now) {
  if (std::exchange(audit_next_, false)) return BeginAudit(board, /*last=*/halt_, now);
  if (!audit_) return Succeed(pb::LastCheck::PASSED, "");

  const pb::Finding finding = WorstFinding(team_);
  const bool startup = audit_->kind() == pb::Audit::STARTUP;
  if (finding.kind() == pb::Finding::FAILED) {
    return Abort(CheckError("the ", startup ? "start-up " : "", "audit of version ", commit_.version,
                            " failed: ", finding.message()));
  }
  if (finding.kind() == pb::Finding::DIFFERED) {
    first_audit_ = {startup ? pb::LastCheck::UNPROVEN : pb::LastCheck::REPAIRED,
                    (startup ? "The layout is unproven, as the engine did not start from the trainer's "
                               "weights, and only the synced version passed the audit: "
                             : "The audit passed only at its second try: ") +
                        finding.message()};
    return BeginAudit(board, /*last=*/true, now);
  }
  if (finding.kind() == pb::Finding::SKIPPED)
    return Succeed(pb::LastCheck::SKIPPED, "The audit was skipped: " + finding.message());
  const auto [result, message] = first_audit_.value_or(std::pair(pb::LastCheck::PASSED, finding.message()));
  Succeed(result, message);
}

void Replica::BeginAudit(const Board& board, bool last, Time now) {
  audit_.emplace().set_last(last);
  deadline_ = now + board.spec.timeout;
  Begin(board, Commit(commit_));
}

void Replica::Succeed(pb::LastCheck::Result audit, const std::string& message) {
  state_ = State::kIdle;
  floor_ = held_ = commit_.version;
  ready_ = true;
  failed_ = false;
  overdue_ = false;
  behind_since_.reset();
  for (auto& [rank, member] : team_.members()) {
    if (!member.following || member.offloaded) relays_.Invalidate();
    member.holds = held_;
    member.offloaded = false;
    member.following = true;
  }
  if (!repaired_.empty()) {
    RecordCheck(pb::LastCheck::REPAIRED, repaired_ + " failed verification, and was sent again.");
  } else if (verify_) {
    RecordCheck(pb::LastCheck::PASSED, "");
  }
  schedule_.NoteTaken(commit_.version);
  pb::Outcome outcome = commit_.ToOutcome();
  if (unsampled_) {
    absl::StrAppend(
        outcome.mutable_note(), outcome.note().empty() ? "" : " ",
        "The engine's layout was not checked for swapped shards, as the coordinator has restarted "
        "since the last publish.");
  }
  if (audit_) {
    RecordAudit(audit, message);
    outcome.set_audit(last_audit_.result());
    outcome.set_audit_message(message);
  }
  relays_.Announce();
  team_.AnswerAll(outcome);
}

}  // namespace weightsync
