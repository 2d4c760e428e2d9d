#include "agent/sync/coordinator/replica.h"

#include "common/status.h"
#include "common/text.h"

namespace weightsync {

Replica::Replica(const std::string& group, const std::string& name, uint64_t committed, Checks& checks,
                 const Post& post)
    : group_(group),
      name_(name),
      checks_(checks),
      team_("replica " + Quoted(group + "/" + name), pb::Call::UPDATE, post),
      floor_(committed) {}

uint64_t Replica::least_version() const {
  uint64_t least = 0;
  for (const auto& [rank, member] : team_.members()) {
    if (member.call) least = std::max(least, member.call->version());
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

void Replica::RecordCheck(pb::LastCheck::Result result, const std::string& message) {
  check_failed_ = result == pb::LastCheck::FAILED;
  checks_.Record(group_ + "/" + name_, commit_.version, result, message);
}

void Replica::Invalidate() {
  held_ = 0;
  ready_ = false;
}

void Replica::Abort(const absl::Status& cause) {
  if (state_ == State::kIdle) return;
  state_ = State::kIdle;
  failed_ = true;
  for (auto& [rank, member] : team_.members()) member.holds = 0;
  if (absl::IsDataLoss(cause)) RecordCheck(pb::LastCheck::FAILED, std::string(cause.message()));
  Invalidate();
  team_.FailAll(cause);
}

void Replica::Advance(const Board& board, const Team& trainer, Time now) {
  if (reported() < board.committed()) behind_since_ = behind_since_.value_or(now);
  if (state_ == State::kIdle) return Gather(board, trainer, now);
  if (state_ != State::kStalled && team_.all_done()) Conclude(board);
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
    verify_ = every != 0 && (++updates_ % every == 0 || failed_);
    write_ = false;
    halt_ = board.spec.on_failure == Spec::OnFailure::kHalt;
    repaired_.clear();
    deadline_ = now + board.spec.timeout;
    Begin(board, *commit);
  } else if (least == 0) {
    team_.AnswerAll({});
  } else if (late) {
    team_.FailAll(Timeout(team_.name(), " waited ", ToString(board.spec.timeout), " for version ", least,
                          ", and the newest is ", board.committed(), ": ", trainer.Awaited("publish"), "."));
  }
}

void Replica::Begin(const Board& board, const Commit& commit) {
  state_ = State::kApplying;
  commit_ = commit;
  supply_ = board.supply;
  const absl::StatusOr<const ReplicaPlan*> plan = commit_.plans->For(team_);
  if (!plan.ok()) return Abort(plan.status());
  write_ |= !ready_ || held_ != commit_.version;
  ready_ &= !write_;

  uint64_t key = Fold(Fold(board.incarnation, commit_.plans->key()), team_.layout_hash());
  for (const std::string& node : commit_.nodes) key = Fold(key, HashText(node));
  for (auto& [rank, member] : team_.members()) {
    pb::Directive directive;
    pb::Round& round = *directive.mutable_round();
    round.set_version(commit_.version);
    if (std::exchange(member.plan_sent, key) != key)
      *round.mutable_plan() = PlanSink(**plan, rank, commit_.nodes);
    round.set_plan_key(key);
    round.set_write(write_);
    round.set_verify(verify_);
    round.set_halt(halt_);
    round.set_whole(commit_.whole && held_ != 0 && held_ != commit_.version);
    team_.Tell(member, std::move(directive));
  }
}

void Replica::Conclude(const Board& board) {
  if (state_ == State::kFinishing) return Succeed();
  bool dirty = false;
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
  if (!write_) return Succeed();
  state_ = State::kFinishing;
  pb::Directive finish;
  finish.mutable_finish();
  for (auto& [rank, member] : team_.members()) team_.Tell(member, finish);
}

void Replica::Succeed() {
  state_ = State::kIdle;
  floor_ = held_ = commit_.version;
  ready_ = true;
  failed_ = false;
  overdue_ = false;
  behind_since_.reset();
  for (auto& [rank, member] : team_.members()) member.holds = 0;
  if (!repaired_.empty()) {
    RecordCheck(pb::LastCheck::REPAIRED, repaired_ + " failed verification, and was sent again.");
  } else if (verify_) {
    RecordCheck(pb::LastCheck::PASSED, "");
  }
  team_.AnswerAll(commit_.ToOutcome());
}

}  // namespace weightsync
