#include "agent/sync/coordinator/trainer.h"

#include <set>

#include "agent/plan/copies.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

// A restart or a new layout leaves one or two versions without marks, and that is no lasting fallback.
constexpr int64_t kLastingVersions = 3;
// It goes to every engine rank in every round.
constexpr size_t kMostDescriptionBytes = 16 << 20;

uint64_t LayoutKey(const Team& trainer, const Spec& spec) {
  uint64_t key = Fold(trainer.layout_hash(), static_cast<uint64_t>(spec.lora));
  for (const std::string& glob : spec.exclude) key = Fold(key, HashText(glob));
  return key;
}

// For each rank, the shards that it is the first to hold.
std::vector<std::vector<uint32_t>> FirstHeld(const TrainerPlan& trainer) {
  std::vector<std::vector<uint32_t>> shards(trainer.ranks);
  for (const CanonicalTensor& tensor : trainer.tensors) {
    for (uint32_t box = 0; box + 1 < tensor.starts.size(); ++box) {
      const Holder& first = tensor.HoldersOf(box).front();
      shards[first.rank].push_back(first.shard);
    }
  }
  return shards;
}

std::optional<int64_t> StepOf(const Member& member) {
  return member.call && member.call->has_step() ? std::optional(member.call->step()) : std::nullopt;
}

std::string StepText(const Member& member) {
  const std::optional<int64_t> step = StepOf(member);
  return step ? absl::StrCat("step ", *step) : "no step";
}

// Streaming holds no model on the trainer's nodes, but the trainer stands still for it. So it is for replicas
// that are waiting, and that would not have shared a node's copy. Bases share pieces only through feeds.
bool ShouldStream(const std::vector<Replica*>& replicas, uint64_t version, const Relays& relays) {
  if (relays.shared_by_bases()) return false;
  std::map<LinkId, const Replica*> nodes;
  for (const Replica* replica : replicas) {
    if (!replica->Awaits(version)) return false;
    for (const auto& [rank, member] : replica->team().members()) {
      if (nodes.try_emplace(member.link, replica).first->second != replica) return false;
    }
  }
  return !replicas.empty();
}

bool WillServe(const Team& trainer) {
  return std::ranges::all_of(
      trainer.members(), [](const auto& rank) { return rank.second.call && rank.second.call->will_serve(); });
}

// A trainer on GPUs that serves next gives its own nodes' engines a version from GPU to GPU, sooner than they
// could take it from a staged copy. Other nodes fetch theirs while their engines generate.
bool ServesOnDevice(const Team& trainer, const std::vector<Replica*>& replicas, const Relays& relays) {
  if (replicas.empty() || relays.shared_by_bases() || !WillServe(trainer)) return false;
  std::set<LinkId> nodes;
  for (const auto& [rank, member] : trainer.members()) {
    if (!member.call || !member.call->has_device()) return false;
    nodes.insert(member.link);
  }
  return std::ranges::all_of(replicas, [&](const Replica* replica) {
    return std::ranges::all_of(replica->team().members(),
                               [&](const auto& rank) { return nodes.contains(rank.second.link); });
  });
}

}  // namespace

void Trainer::Recount() {
  for (auto& [rank, member] : team_.members()) {
    member.publishes_agreed = member.publishes - (team_.InJointCall(member) ? 1 : 0);
  }
}

void Trainer::Abort(const absl::Status& cause) {
  if (state_ == State::kIdle) return;
  state_ = State::kIdle;
  team_.FailAll(cause);
}

void Trainer::Advance(Time now) {
  if (!publishing_since_ || team_.members().empty()) publishing_since_ = team_.first_call();
  if (state_ == State::kIdle) Gather(now);
  if (state_ == State::kFilling) Collect(now);
  if (state_ == State::kDelivering) Deliver(now);
  AnswerWaits(now);
}

void Trainer::Replan() {
  if (!team_.complete()) return board_.upcoming.reset();
  const uint64_t layout = LayoutKey(team_, board_.spec);
  const bool may_share = layout != board_.unshared_key;
  const uint64_t key = may_share ? layout : Fold(layout, 1);
  if (board_.upcoming != nullptr && board_.upcoming->key() == key) return;
  board_.upcoming = board_.commit && board_.commit->plans->key() == key
                        ? board_.commit->plans
                        : std::make_shared<Plans>(team_, board_.spec, key, may_share);
}

std::vector<Replica*> Trainer::Live(Plans& plans) const {
  std::vector<Replica*> live;
  for (auto& [key, replica] : replicas_) {
    if (replica.team().complete() && !replica.overdue() && plans.For(replica.team()).ok())
      live.push_back(&replica);
  }
  return live;
}

std::vector<Replica*> Trainer::Behind(uint64_t version) const {
  if (!board_.commit) return {};
  std::vector<Replica*> behind = Live(*board_.commit->plans);
  std::erase_if(behind, [&](const Replica* replica) {
    return replica->asleep() ? replica->secured() >= version : replica->ready() && replica->held() >= version;
  });
  return behind;
}

std::vector<Replica*> Trainer::AwakeBehind(uint64_t version) const {
  std::vector<Replica*> behind = Behind(version);
  std::erase_if(behind, [](const Replica* replica) { return replica->asleep(); });
  return behind;
}

bool Trainer::delivered() const {
  return board_.commit && !Live(*board_.commit->plans).empty() && Behind(board_.commit->version).empty();
}

std::vector<Replica*> Trainer::WantingBase(const Commit& commit) const {
  if (!commit.frozen) return {};
  std::vector<Replica*> wanting = Live(*commit.plans);
  std::erase_if(wanting, [&](const Replica* replica) { return !replica->WantsBase(board_.spec, commit); });
  return wanting;
}

std::string Trainer::GiveUpOn(const std::vector<Replica*>& replicas) {
  std::vector<std::string> names;
  for (Replica* replica : replicas) {
    replica->set_overdue(true);
    names.push_back(replica->team().name());
  }
  return Listed(names);
}

void Trainer::Gather(Time now) {
  const std::optional<Time> first = team_.first_call();
  if (!first) return;
  const bool late = now >= *first + board_.spec.timeout;
  if (!team_.all_called()) {
    if (late)
      team_.FailAll(Timeout(team_.Awaited("publish"), " within ", ToString(board_.spec.timeout), "."));
    return;
  }
  team_.FormCohort();
  absl::Status status = CheckAgreement();
  status.Update(board_.upcoming->trainer().status());
  if (!status.ok()) return team_.FailAll(status);
  const absl::StatusOr<bool> quorum = board_.commit ? true : HasQuorum(late);
  if (!quorum.ok()) return team_.FailAll(quorum.status());
  if (*quorum) Begin(now, /*base_changed=*/false);
}

absl::Status Trainer::CheckAgreement() {
  const Member& first = team_.members().begin()->second;
  const uint64_t count = first.publishes - first.publishes_agreed;
  absl::Status status;
  for (const auto& [rank, member] : team_.members()) {
    const uint64_t own = member.publishes - member.publishes_agreed;
    if (StepOf(member) != StepOf(first)) {
      status.Update(Unavailable("trainer rank 0 published ", StepText(first), ", and rank ", rank,
                                " published ", StepText(member), ". Every rank must publish the same step."));
    } else if (!StepOf(first) && own != count) {
      // Equal steps show that the calls belong together. Without steps, only the count can.
      status.Update(
          Unavailable("since they last agreed, trainer rank 0 has made ", Counted(count, "call"),
                      " to publish and rank ", rank, " has made ", own,
                      ", so their weights may be of different steps. Call publish again on every rank."));
    }
  }
  for (auto& [rank, member] : team_.members()) member.publishes_agreed = member.publishes;
  return status;
}

absl::StatusOr<bool> Trainer::HasQuorum(bool late) const {
  bool quorum = true;
  for (const Spec::Group& group : board_.spec.groups) {
    int64_t joined = 0;
    absl::Status refusal;
    std::string partial;
    for (const auto& [key, replica] : replicas_) {
      if (replica.group() != group.name) continue;
      if (!replica.team().complete()) {
        partial = ": " + replica.team().Awaited("update");
        continue;
      }
      const absl::Status status = board_.upcoming->For(replica.team()).status();
      joined += status.ok() ? 1 : 0;
      refusal.Update(status);
    }
    if (joined >= group.min_replicas) continue;
    RETURN_IF_ERROR(refusal);
    if (late) {
      return Timeout("the first publish waited ", ToString(board_.spec.timeout), " for ",
                     Counted(group.min_replicas, "replica"), " of group ", Quoted(group.name), ", and ",
                     joined, " joined", partial,
                     ". Create the Subscribers first and keep them, or lower spec.rollouts[].minReplicas.");
    }
    quorum = false;
  }
  return quorum;
}

void Trainer::Begin(Time now, bool base_changed) {
  const Spec& spec = board_.spec;
  const bool deltas = spec.mode == Spec::Mode::kDelta;
  state_ = State::kFilling;
  deadline_ = now + spec.timeout + kGrace;
  attempt_ = {.version = ++highest_,
              .incarnation = board_.incarnation,
              .step = StepOf(team_.members().begin()->second),
              .whole = deltas && spec.full_every > 0 && deltas_in_a_row_ >= spec.full_every,
              .plans = board_.upcoming,
              .unshared_key = board_.unshared_key};
  const bool adamw = spec.detector == Spec::Detector::kAdamW;
  const bool snapshot = deltas && !adamw;
  attempt_.previous = board_.committed();
  attempt_.delta = deltas && !attempt_.whole && (snapshot || board_.commit);
  attempt_.marked = attempt_.delta && adamw;
  attempt_.frozen = spec.lora == Spec::Lora::kAdapter;
  attempt_.stored = snapshot && !attempt_.frozen;
  const bool same =
      board_.commit && board_.commit->plans == attempt_.plans && !base_changed && (!adamw || attempt_.marked);
  attempt_.base_version = same ? board_.commit->base_version : attempt_.version;
  if (base_changed) attempt_.reason = "the frozen base has changed.";
  if (adamw && !board_.commit) attempt_.reason = "the first version has no marks.";

  const std::vector<Replica*> live = Live(*attempt_.plans);
  const std::vector<Replica*> want_base = WantingBase(attempt_);
  std::vector<Replica*> want_whole = live;
  std::erase_if(want_whole, [&](const Replica* replica) { return !replica->WantsWhole(spec, attempt_); });
  streamed_ =
      !snapshot && !attempt_.marked &&
      (ShouldStream(live, attempt_.version, relays_) || (!deltas && ServesOnDevice(team_, live, relays_)));
  base_for_all_ = want_base.size() == live.size();
  const bool base_streamed = ShouldStream(want_base, attempt_.version, relays_);
  const bool whole_streamed = ShouldStream(want_whole, attempt_.version, relays_);
  wanted_streamed_ = base_streamed || whole_streamed;
  const bool staged = attempt_.marked ? !want_whole.empty() && !whole_streamed : !streamed_;

  pb::OpenVersion open;
  open.set_version(attempt_.version);
  open.set_incarnation(attempt_.incarnation);
  open.set_keep(snapshot ? pb::OpenVersion::STORE
                : staged ? pb::OpenVersion::STAGING
                         : pb::OpenVersion::NOTHING);
  open.set_stage_base(!want_base.empty() && !base_streamed);
  open.set_diff(attempt_.delta && snapshot);
  open.set_marked(attempt_.marked);
  open.set_screening(!spec.reject_non_finite   ? pb::SCREEN_NEW
                     : *spec.reject_non_finite ? pb::SCREEN_ALL
                                               : pb::SCREEN_NOTHING);
  if (const absl::Status sent = SendPlans(open); !sent.ok()) return Abort(sent);
  pb::Directive fill;
  fill.mutable_fill()->set_version(attempt_.version);
  fill.mutable_fill()->set_adamw(adamw);
  // What comes from a relay is judged by fingerprints that came from the source.
  fill.mutable_fill()->set_defer(streamed_ && !attempt_.frozen && open.screening() == pb::SCREEN_NOTHING &&
                                 !relays_.shared());
  fill.mutable_fill()->set_lora(spec.lora == Spec::Lora::kAdapter  ? pb::Hook::ADAPTER
                                : spec.lora == Spec::Lora::kMerged ? pb::Hook::MERGED
                                                                   : pb::Hook::NONE);
  sampling_ = attempt_.plans->wants_samples();
  std::vector<std::vector<uint32_t>> sampled;
  if (sampling_) sampled = FirstHeld(*attempt_.plans->trainer());
  for (auto& [rank, member] : team_.members()) {
    attempt_.nodes.push_back(member.node);
    if (sampling_) fill.mutable_fill()->mutable_sampled()->Assign(sampled[rank].begin(), sampled[rank].end());
    team_.Tell(member, fill);
  }
}

void Trainer::Collect(Time now) {
  if (!team_.all_done()) {
    if (now >= deadline_)
      Abort(Timeout(team_.Unfinished(), " publishing within ", ToString(board_.spec.timeout), "."));
    return;
  }
  std::string unkept;
  std::string base_unkept;
  std::string unmarked;
  bool base_changed = false;
  int64_t diffed = 0;
  int64_t undiffed = 0;
  int64_t wire_bytes = 0;
  int64_t fast_link = 0;
  for (const auto& [rank, member] : team_.members()) {
    if (!member.done) continue;
    if (unkept.empty()) unkept = member.done->unkept();
    if (base_unkept.empty()) base_unkept = member.done->base_unkept();
    if (unmarked.empty()) unmarked = member.done->unmarked();
    base_changed |= member.done->base_changed();
    diffed += member.done->diffed();
    undiffed += member.done->undiffed();
    wire_bytes += member.done->wire_bytes();
    fast_link = std::max(fast_link, member.done->fast_link());
  }
  const CopyDifference copies = CompareCopies(team_.layouts(), team_.answers());
  if (copies.mixed) {
    board_.unshared_key = LayoutKey(team_, board_.spec);
    Replan();
    if (const absl::Status planned = board_.upcoming->trainer().status(); !planned.ok())
      return Abort(planned);
    return Begin(now, /*base_changed=*/false);
  }
  JoinedDescription described = JoinDescriptions(team_.layouts(), team_.answers());
  attempt_.adapter = std::move(described.text);
  if (attempt_.adapter.size() > kMostDescriptionBytes) {
    return Abort(LayoutError("the trainer's adapter settings and extra state take more than ",
                             HumanBytes(kMostDescriptionBytes),
                             " over all its ranks, which is the limit. Exclude some extra state."));
  }
  if (base_changed && attempt_.base_version != attempt_.version) {
    if (!base_for_all_) return Begin(now, /*base_changed=*/true);
    attempt_.base_version = attempt_.version;
  }

  if (!unkept.empty()) {
    attempt_.reason = unkept;
  } else if (attempt_.whole) {
    attempt_.reason = "spec.transfer.fullEvery asks for a full update.";
  } else if (!unmarked.empty()) {
    attempt_.reason = unmarked;
  } else if (attempt_.delta && undiffed > 0) {
    attempt_.reason =
        board_.commit
            ? absl::StrCat("the layout has changed or a store was lost, so there is no snapshot to compare ",
                           Counted(undiffed, "element"), " with.")
            : "the first version has no snapshot to compare with.";
  } else if (fast_link > 0) {
    attempt_.fast_link = true;
    attempt_.reason = absl::StrCat("some pieces go whole, which at the link's ", HumanBytes(fast_link),
                                   " a second is faster than encoding their changes.");
  }
  if (!base_unkept.empty()) {
    absl::StrAppend(&attempt_.reason, attempt_.reason.empty() ? "" : " ",
                    "A replica that lacks the base can ",
                    "get it only while the trainer is in publish, wait or serving: ", base_unkept);
  }
  attempt_.stored &= unkept.empty();
  attempt_.delta &= diffed >= undiffed;
  attempt_.wire_bytes = wire_bytes;
  attempt_.at = now;
  deltas_in_a_row_ = attempt_.delta ? deltas_in_a_row_ + 1 : 0;
  board_.copies_differ = attempt_.copies_differ =
      copies.description.empty() ? described.difference : copies.description;
  NoteUnmarked(unmarked);
  if (sampling_) attempt_.plans->TakeSamples(team_);
  board_.commit = attempt_;
  ++board_.supply;
  announce_();

  wanted_only_ = !streamed_ && unkept.empty();
  if (wanted_only_ && !wanted_streamed_ && base_unkept.empty()) return Return(attempt_.ToOutcome());
  state_ = State::kDelivering;
  deadline_ = now + board_.spec.timeout;
  pb::Directive deliver;
  deliver.mutable_deliver();
  for (auto& [rank, member] : team_.members()) team_.Tell(member, deliver);
}

void Trainer::NoteUnmarked(const std::string& unmarked) {
  if (board_.spec.detector == Spec::Detector::kAdamW && !attempt_.marked) return;
  unmarked_in_a_row_ = unmarked.empty() ? 0 : unmarked_in_a_row_ + 1;
  board_.detector_fallback = unmarked_in_a_row_ >= kLastingVersions ? unmarked : "";
}

void Trainer::Deliver(Time now) {
  std::vector<Replica*> behind = AwakeBehind(attempt_.version);
  const bool will_serve = WillServe(team_);
  std::erase_if(behind, [&](const Replica* replica) {
    if (will_serve && !replica->InUpdate(attempt_.version)) return true;
    // A replica that is not in update most likely holds the base, and may be waiting for this very thread.
    const bool wants =
        replica->WantsBase(board_.spec, attempt_) || replica->WantsWhole(board_.spec, attempt_);
    return wanted_only_ && !(wants && replica->InUpdate(attempt_.version));
  });
  if (!behind.empty() && now < deadline_) return;
  pb::Outcome outcome = attempt_.ToOutcome();
  if (!behind.empty()) {
    const bool none_took_it = behind.size() == Live(*attempt_.plans).size();
    outcome.set_reason(absl::StrCat(GiveUpOn(behind), " did not take version ", attempt_.version, " within ",
                                    ToString(board_.spec.timeout), ", and no node keeps it",
                                    attempt_.reason.empty() ? "." : ": ", attempt_.reason));
    if (none_took_it) return Abort(Timeout(outcome.reason()));
  }
  Return(outcome);
}

void Trainer::Return(const pb::Outcome& outcome) {
  state_ = State::kIdle;
  publishing_since_.reset();
  team_.AnswerAll(outcome);
}

std::vector<Replica*> Trainer::Awaited(const pb::Call& wait, Time now) {
  std::vector<Replica*> behind = AwakeBehind(wait.version());
  std::erase_if(behind, [&](const Replica* replica) {
    return wait.staged() && staging_.Done(replica->team(), wait.version(), now);
  });
  return behind;
}

void Trainer::AnswerWaits(Time now) {
  // Giving up on a replica ends every rank's wait for it alike, whenever each wait began.
  std::map<std::pair<uint64_t, bool>, std::optional<pb::Outcome>> verdicts;
  for (const auto& [rank, member] : team_.members()) {
    if (!member.call || member.call->kind() != pb::Call::WAIT) continue;
    const uint64_t version = member.call->version();
    std::optional<pb::Outcome>& verdict = verdicts[{version, member.call->staged()}];
    if (verdict) continue;
    if (version > board_.committed() && version <= member.seen) {
      if (board_.recovering) continue;
      verdict = Failed(Unavailable("cannot wait for version ", version,
                                   ", which was lost when an agent restarted. Publish again."));
    } else if (version > board_.committed()) {
      verdict =
          Failed(SpecError("cannot wait for version ", version, ": the newest is ", board_.committed(), "."));
    } else if (const std::vector<Replica*> behind = Awaited(*member.call, now);
               behind.empty() || version == 0) {
      verdict.emplace();
    } else if (now >= member.called_at + board_.spec.timeout) {
      verdict = Failed(Timeout(GiveUpOn(behind),
                               member.call->staged() ? " did not stage version " : " did not reach version ",
                               version, " within ", ToString(board_.spec.timeout), "."));
    }
  }
  for (auto& [rank, member] : team_.members()) {
    if (!member.call || member.call->kind() != pb::Call::WAIT) continue;
    if (const std::optional<pb::Outcome>& verdict = verdicts[{member.call->version(), member.call->staged()}])
      team_.Answer(member, *verdict);
  }
}

}  // namespace weightsync
