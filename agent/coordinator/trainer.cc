#include "agent/coordinator/trainer.h"

#include <set>

#include "agent/plan/copies.h"
#include "agent/plan/maxima.h"
#include "agent/plan/messages.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::coordinator {
namespace {

// A restart or a new layout leaves one or two versions without marks, and that is no lasting fallback.
constexpr int64_t kLastingVersions = 3;
// It goes to every engine rank in every round.
constexpr size_t kMostDescriptionBytes = 16 << 20;

uint64_t LayoutKey(const RankGroup& trainer, const Spec& spec) {
  uint64_t key = plan::Fold(trainer.layout_hash(), static_cast<uint64_t>(spec.lora));
  for (const std::string& glob : spec.exclude) key = plan::Fold(key, plan::HashText(glob));
  return key;
}

// For each rank, the shards that it is the first to hold.
std::vector<std::vector<uint32_t>> FirstHeld(const plan::TrainerPlan& trainer) {
  std::vector<std::vector<uint32_t>> shards(trainer.ranks);
  for (const plan::CanonicalTensor& tensor : trainer.tensors) {
    for (uint32_t box = 0; box + 1 < tensor.starts.size(); ++box) {
      const plan::Holder& first = tensor.HoldersOf(box).front();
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

bool WillServe(const RankGroup& trainer) {
  return trainer.AllOf([](const Member& member) { return member.call && member.call->will_serve(); });
}

std::set<uint64_t> NodesOf(const RankGroup& ranks) {
  std::set<uint64_t> nodes;
  for (const auto& [rank, member] : ranks.members()) nodes.insert(member.connection);
  return nodes;
}

// The sums of the ranks' counts, and the lowest rank's word of each trouble.
pb::Filled Combine(const std::vector<const pb::Filled*>& answers) {
  pb::Filled all;
  for (const pb::Filled* own : answers) {
    if (!all.has_refusal() && own->has_refusal()) all.set_refusal(own->refusal());
    if (!all.has_frozen_refusal() && own->has_frozen_refusal()) all.set_frozen_refusal(own->frozen_refusal());
    if (!all.has_unmarked() && own->has_unmarked()) all.set_unmarked(own->unmarked());
    all.set_frozen_changed(all.frozen_changed() || own->frozen_changed());
    all.set_diffed(all.diffed() + own->diffed());
    all.set_undiffed(all.undiffed() + own->undiffed());
    all.set_wire_bytes(all.wire_bytes() + own->wire_bytes());
    all.set_bandwidth(std::max(all.bandwidth(), own->bandwidth()));
  }
  return all;
}

std::string WithPods(const RankGroup& ranks) {
  std::set<std::string> pods;
  for (const auto& [rank, member] : ranks.members()) {
    if (!member.pod_name.empty()) pods.insert(Whereabouts(member.pod_name, member.node));
  }
  return pods.empty() ? ranks.name()
                      : absl::StrCat(ranks.name(), " (", Listed({pods.begin(), pods.end()}), ")");
}

}  // namespace

void Trainer::Recount() {
  for (auto& [rank, member] : ranks_.members())
    member.publishes_agreed = member.publishes - (ranks_.InJointCall(member) ? 1 : 0);
}

void Trainer::Abort(const absl::Status& cause) {
  if (state_ == State::kIdle) return;
  state_ = State::kIdle;
  // A node may have had no room for its plan.
  if (absl::IsResourceExhausted(cause)) {
    for (auto& [rank, member] : ranks_.members()) member.plan_sent = 0;
  }
  ranks_.FailAll(cause);
}

void Trainer::Advance(Time now) {
  if (!publishing_since_ || ranks_.members().empty()) publishing_since_ = ranks_.first_call();
  if (state_ == State::kIdle) Gather(now);
  if (state_ == State::kFilling) Collect(now);
  if (state_ == State::kDelivering) Deliver(now);
  AnswerWaits(now);
}

void Trainer::Replan() {
  if (!ranks_.complete()) return sync_.upcoming.reset();
  const uint64_t layout = LayoutKey(ranks_, sync_.spec);
  const bool may_share = layout != sync_.unshared_key;
  const uint64_t key = may_share ? layout : plan::Fold(layout, 1);
  if (sync_.upcoming != nullptr && sync_.upcoming->key() == key) return;
  sync_.upcoming = sync_.commit && sync_.commit->plans->key() == key
                       ? sync_.commit->plans
                       : std::make_shared<Plans>(ranks_, sync_.spec, key, may_share);
}

std::vector<Replica*> Trainer::Live(Plans& plans) const {
  std::vector<Replica*> live;
  for (auto& [key, replica] : replicas_) {
    if (replica.ranks().complete() && !replica.overdue() && plans.For(replica.ranks()).ok())
      live.push_back(&replica);
  }
  return live;
}

std::vector<Replica*> Trainer::AwakeBehind(uint64_t version) const {
  if (!sync_.commit) return {};
  std::vector<Replica*> behind = Live(*sync_.commit->plans);
  std::erase_if(behind,
                [&](const Replica* replica) { return replica->asleep() || replica->Reached(version); });
  return behind;
}

pb::Retain::Delivery Trainer::Delivery() {
  if (!sync_.commit) return pb::Retain::OWED;
  std::vector<Replica*> behind = Live(*sync_.commit->plans);
  const auto reached = [&](const Replica* replica) { return replica->Reached(sync_.committed()); };
  const bool delivered = std::erase_if(behind, reached) > 0 && behind.empty();
  owed_ &= !delivered;
  if (delivered) return pb::Retain::DELIVERED;
  return owed_ || std::ranges::any_of(behind, &Replica::asleep) ? pb::Retain::OWED : pb::Retain::WANTED;
}

std::vector<Replica*> Trainer::WantingFrozen(const Commit& commit) const {
  if (!commit.has_frozen()) return {};
  std::vector<Replica*> wanting = Live(*commit.plans);
  std::erase_if(wanting, [&](const Replica* replica) { return !replica->WantsFrozen(sync_.spec, commit); });
  return wanting;
}

std::string Trainer::Awaits() const {
  if (state_ == State::kFilling) return ranks_.Unfinished(": still at work");
  if (state_ == State::kDelivering) {
    std::vector<std::string> names;
    for (const Replica* replica : AwakeBehind(attempt_.version()))
      names.push_back(WithPods(replica->ranks()));
    return absl::StrCat("it streams version ", attempt_.version(), " to ", Listed(names));
  }
  if (!ranks_.first_call()) return "";
  if (!ranks_.all_called()) return ranks_.Awaited("publish");
  return !sync_.commit ? "the first publish waits for spec.rollouts[].minReplicas"
                       : "it lets a replica finish a version that no node has room to keep";
}

std::string Trainer::GiveUpOn(const std::vector<Replica*>& replicas) {
  std::vector<std::string> names;
  for (Replica* replica : replicas) {
    replica->set_overdue(true);
    names.push_back(WithPods(replica->ranks()));
  }
  return Listed(names);
}

void Trainer::Gather(Time now) {
  if (!ranks_.Gather("publish", sync_.spec.timeout, now)) return;
  const bool late = ranks_.Late(sync_.spec.timeout, now);
  if (!late && std::ranges::any_of(replicas_, [](const auto& entry) { return entry.second.Starving(); }))
    return;
  absl::Status status = CheckAgreement();
  status.Update(sync_.upcoming->trainer().status());
  if (!status.ok()) return ranks_.FailAll(status);
  const absl::StatusOr<bool> quorum = sync_.commit ? true : HasQuorum(late);
  if (!quorum.ok()) return ranks_.FailAll(quorum.status());
  if (*quorum) Begin(now, /*frozen_changed=*/false);
}

absl::Status Trainer::CheckAgreement() {
  const Member& first = ranks_.members().begin()->second;
  const uint64_t count = first.publishes - first.publishes_agreed;
  absl::Status status;
  for (const auto& [rank, member] : ranks_.members()) {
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
  for (auto& [rank, member] : ranks_.members()) member.publishes_agreed = member.publishes;
  return status;
}

absl::StatusOr<bool> Trainer::HasQuorum(bool late) const {
  bool quorum = true;
  for (const Spec::Group& group : sync_.spec.groups) {
    int64_t joined = 0;
    absl::Status refusal;
    std::string partial;
    for (const auto& [key, replica] : replicas_) {
      if (replica.group() != group.name) continue;
      if (!replica.ranks().complete()) {
        partial = ": " + replica.ranks().Awaited("update");
        continue;
      }
      const absl::Status status = sync_.upcoming->For(replica.ranks()).status();
      joined += status.ok() ? 1 : 0;
      refusal.Update(status);
    }
    if (joined >= group.min_replicas) continue;
    RETURN_IF_ERROR(refusal);
    if (late) {
      return Timeout("the first publish waited ", ToString(sync_.spec.timeout), " for ",
                     Counted(group.min_replicas, "replica"), " of group ", Quoted(group.name), ", and ",
                     joined, " joined", partial,
                     ". Create the Subscribers first and keep them, or lower spec.rollouts[].minReplicas.");
    }
    quorum = false;
  }
  return quorum;
}

PublishFacts Trainer::FactsFor(uint64_t version, bool frozen_changed) const {
  using LastCommit = PublishFacts::LastCommit;
  const std::optional<Commit>& last = sync_.commit;
  PublishFacts facts{.last_commit = !last                                             ? LastCommit::kNone
                                    : last->plans != sync_.upcoming || frozen_changed ? LastCommit::kOutdated
                                                                                      : LastCommit::kAlike,
                     .deltas_in_a_row = deltas_in_a_row_,
                     .relayed = topology_.relayed()};
  for (const Replica* replica : Live(*sync_.upcoming)) {
    facts.replicas.push_back({NodesOf(replica->ranks()), replica->Awaits(version),
                              !last || replica->Lacks(last->record.last_full_version()),
                              replica->AuditedAt(sync_.spec, version)});
  }
  const auto on_gpu = [](const Member& member) { return member.call && member.call->has_device(); };
  if (WillServe(ranks_) && ranks_.AllOf(on_gpu)) facts.serving_gpu_nodes = NodesOf(ranks_);
  return facts;
}

void Trainer::Begin(Time now, bool frozen_changed) {
  state_ = State::kFilling;
  deadline_ = now + sync_.spec.timeout + kGrace;
  attempt_ = {.plans = sync_.upcoming};
  pb::CommitRecord& record = attempt_.record;
  record.set_version(++highest_);
  record.set_incarnation(sync_.incarnation);
  record.set_plans_key(attempt_.plans->key());
  record.set_previous(sync_.committed());
  record.set_unshared_key(sync_.unshared_key);
  if (const std::optional<int64_t> step = StepOf(ranks_.members().begin()->second)) record.set_step(*step);
  std::map<std::string, uint32_t> numbers;
  for (const auto& [rank, member] : ranks_.members()) {
    const auto [number, added] = numbers.try_emplace(member.node, numbers.size());
    if (added) record.add_nodes(member.node);
    record.add_node_of_rank(number->second);
  }
  *record.mutable_plan() = DecidePublish(sync_.spec, FactsFor(record.version(), frozen_changed));
  record.set_last_full_version(record.plan().starts_over() || !sync_.commit
                                   ? record.version()
                                   : sync_.commit->record.last_full_version());
  frozen_for_all_ = WantingFrozen(attempt_).size() == Live(*attempt_.plans).size();
  const bool adamw = sync_.spec.detector == Spec::Detector::kAdamW;
  if (frozen_changed) record.mutable_reason()->set_detail("the frozen base has changed.");
  if (adamw && !sync_.commit) record.mutable_reason()->set_detail("the first version has no marks.");
  if (const absl::Status opened = Open(); !opened.ok()) return Abort(opened);

  pb::Directive directive;
  pb::Fill& fill = *directive.mutable_fill();
  fill.set_version(record.version());
  fill.set_adamw(adamw);
  fill.set_measure(measuring_);
  fill.set_lora(record.plan().lora());
  sampling_ = attempt_.plans->wants_samples();
  std::vector<std::vector<uint32_t>> sampled;
  if (sampling_) sampled = FirstHeld(*attempt_.plans->trainer());
  for (auto& [rank, member] : ranks_.members()) {
    if (sampling_) fill.mutable_sampled()->Assign(sampled[rank].begin(), sampled[rank].end());
    for (size_t i = 0; sampling_ && i < outputs_[rank].size(); ++i)
      fill.add_sampled(member.layout->shards.size() + i);
    ranks_.Tell(member, directive);
  }
}

absl::Status Trainer::Open() {
  Plans& plans = *attempt_.plans;
  std::map<std::string, std::set<uint64_t>> layouts;
  std::set<uint64_t> refused;
  for (const auto& [key, replica] : replicas_) {
    if (!replica.ranks().complete()) continue;
    (plans.For(replica.ranks()).ok() ? layouts[replica.group()] : refused)
        .insert(replica.ranks().layout_hash());
  }
  plans.KeepOnly(std::move(layouts), refused);
  ASSIGN_OR_RETURN(const auto fitting, plans.Serve(ranks_));
  uint64_t key = plans.key();
  std::vector<const plan::ReplicaPlan*> served;
  for (const auto& [layout, plan] : fitting) {
    key = plan::Fold(key, layout);
    served.push_back(plan);
  }
  measuring_ =
      std::ranges::any_of(served, [](const auto* plan) { return !plan->counterparts.quantized().empty(); });
  for (const auto& [rank, member] : ranks_.members()) key = plan::Fold(key, member.id);
  bool replanned = false;
  for (auto& [rank, member] : ranks_.members()) replanned |= std::exchange(member.plan_sent, key) != key;
  std::vector<pb::SourcePlan> sources;
  if (replanned) {
    sources = plan::PlanSources(*plans.trainer(), ranks_.layouts(), served);
    std::vector<plan::OutputSalts> outputs(sources.size());
    std::ranges::transform(sources, outputs.begin(), plan::SaltsOf);
    if (measuring_ && outputs != outputs_) plans.WantSamples();
    outputs_ = std::move(outputs);
  }
  std::map<ConnectionId, pb::Directive> directives;
  for (const auto& [rank, member] : ranks_.members()) {
    pb::OpenVersion& open = *directives[member.connection].mutable_open();
    open.set_version(attempt_.version());
    open.set_incarnation(sync_.incarnation);
    *open.mutable_plan() = attempt_.record.plan();
    if (replanned) (*open.mutable_sources())[member.id] = std::move(sources[rank]);
  }
  for (auto& [connection, directive] : directives) post_(connection, std::move(directive));
  return absl::OkStatus();
}

void Trainer::Collect(Time now) {
  if (!ranks_.all_done()) {
    if (now >= deadline_)
      Abort(Timeout(ranks_.Unfinished(), " publishing within ", ToString(sync_.spec.timeout), "."));
    return;
  }
  if (std::exchange(measuring_, false)) return Exchange();
  const plan::Layouts layouts = ranks_.layouts();
  const std::vector<const pb::Filled*> answers = ranks_.answers(&pb::Done::filled);
  const plan::CopyDifference copies = plan::CompareCopies(layouts, answers);
  if (copies.mixed) {
    sync_.unshared_key = LayoutKey(ranks_, sync_.spec);
    Replan();
    if (const absl::Status planned = sync_.upcoming->trainer().status(); !planned.ok()) return Abort(planned);
    return Begin(now, /*frozen_changed=*/false);
  }
  plan::JoinedDescription described = plan::JoinDescriptions(layouts, answers);
  if (described.text.size() > kMostDescriptionBytes) {
    return Abort(LayoutError("the trainer's adapter settings and extra state take more than ",
                             HumanBytes(kMostDescriptionBytes),
                             " over all its ranks, which is the limit. Exclude some extra state."));
  }
  const pb::Filled filled = Combine(answers);
  pb::CommitRecord& record = attempt_.record;
  const pb::PublishPlan& plan = record.plan();
  if (filled.frozen_changed() && !plan.starts_over()) {
    if (!frozen_for_all_) return Begin(now, /*frozen_changed=*/true);
    record.set_last_full_version(record.version());
  }
  record.set_adapter(std::move(described.text));
  record.set_copies_differ(copies.description.empty() ? described.difference : copies.description);
  record.set_stored(plan.keep() == pb::PublishPlan::STORE && !attempt_.has_frozen() && !filled.has_refusal());
  record.set_delta((plan.changes() == pb::PublishPlan::SNAPSHOT || attempt_.from_marks()) &&
                   filled.diffed() >= filled.undiffed());
  record.set_wire_bytes(filled.wire_bytes());
  Explain(filled);
  attempt_.at = now;
  deltas_in_a_row_ = record.delta() ? deltas_in_a_row_ + 1 : 0;
  if (sampling_) attempt_.plans->TakeSamples(ranks_, outputs_);
  sync_.commit = attempt_;
  ++sync_.source_changes;
  owed_ = !WillServe(ranks_);
  announce_();

  awaited_ = filled.has_refusal()          ? pb::PublishPlan::EVERYBODY
             : filled.has_frozen_refusal() ? std::max(plan.awaited(), pb::PublishPlan::THOSE_IN_NEED)
                                           : plan.awaited();
  if (awaited_ == pb::PublishPlan::NOBODY) return Return(attempt_.ToOutcome());
  state_ = State::kDelivering;
  deadline_ = now + sync_.spec.timeout;
  ranks_.TellAll(&pb::Directive::mutable_deliver);
}

void Trainer::Exchange() {
  absl::StatusOr<std::vector<pb::Maxima>> maxima = plan::ExchangeMaxima(ranks_.answers(&pb::Done::measured));
  if (!maxima.ok()) return Abort(maxima.status());
  for (auto& [rank, member] : ranks_.members()) {
    pb::Directive directive;
    directive.mutable_maxima()->Swap(&(*maxima)[rank]);
    ranks_.Tell(member, std::move(directive));
  }
}

void Trainer::Explain(const pb::Filled& filled) {
  const pb::PublishPlan::Changes changes = attempt_.record.plan().changes();
  pb::Reason& reason = *attempt_.record.mutable_reason();
  const auto set = [&reason](pb::Reason::Code code, const auto&... parts) {
    reason.set_code(code);
    reason.set_detail(absl::StrCat(parts...));
  };
  if (filled.has_refusal()) {
    set(pb::Reason::BUDGET, filled.refusal());
  } else if (changes == pb::PublishPlan::RESEND) {
    set(pb::Reason::NOTE, "spec.transfer.fullEvery asks for a full update.");
  } else if (filled.has_unmarked()) {
    set(pb::Reason::UNMARKED, filled.unmarked());
  } else if (changes != pb::PublishPlan::NONE && filled.undiffed() > 0 && !sync_.commit) {
    set(pb::Reason::NOTE, "the first version has no snapshot to compare with.");
  } else if (changes != pb::PublishPlan::NONE && filled.undiffed() > 0) {
    set(pb::Reason::NOTE, "the layout has changed or a store was lost, so there is no snapshot to compare ",
        Counted(filled.undiffed(), "element"), " with.");
  } else if (filled.bandwidth() > 0) {
    set(pb::Reason::FAST_LINK, "some pieces go whole, which at the link's ", HumanBytes(filled.bandwidth()),
        " a second is faster than encoding their changes.");
  }
  if (filled.has_frozen_refusal()) {
    set(reason.code(), reason.detail(), reason.detail().empty() ? "" : " ",
        "A replica that lacks the base can get it only while the trainer is in publish, wait or serving: ",
        filled.frozen_refusal());
  }
  if (sync_.spec.detector == Spec::Detector::kAdamW && !attempt_.from_marks()) return;
  unmarked_in_a_row_ = filled.has_unmarked() ? unmarked_in_a_row_ + 1 : 0;
  sync_.detector_fallback = unmarked_in_a_row_ >= kLastingVersions ? filled.unmarked() : "";
}

void Trainer::Deliver(Time now) {
  const uint64_t version = attempt_.version();
  std::vector<Replica*> behind = AwakeBehind(version);
  const bool will_serve = WillServe(ranks_);
  std::erase_if(behind, [&](const Replica* replica) {
    if (awaited_ == pb::PublishPlan::EVERYBODY) return will_serve && !replica->InUpdate(version);
    // One that is not in update most likely needs nothing, and may be waiting for the trainer's own thread.
    return !replica->InUpdate(version) ||
           !(replica->WantsFrozen(sync_.spec, attempt_) || replica->WantsWhole(sync_.spec, attempt_));
  });
  if (!behind.empty() && now < deadline_) return;
  pb::Outcome outcome = attempt_.ToOutcome();
  if (!behind.empty()) {
    const bool none_took_it = behind.size() == Live(*attempt_.plans).size();
    std::string& detail = *outcome.mutable_reason()->mutable_detail();
    detail = absl::StrCat(GiveUpOn(behind), " did not take version ", version, " within ",
                          ToString(sync_.spec.timeout), ", and no node keeps it", detail.empty() ? "." : ": ",
                          detail);
    if (none_took_it) return Abort(Timeout(detail));
  }
  Return(outcome);
}

void Trainer::Return(const pb::Outcome& outcome) {
  state_ = State::kIdle;
  publishing_since_.reset();
  ranks_.AnswerAll(outcome);
}

std::vector<Replica*> Trainer::Awaited(const pb::Call& wait, Time now) {
  std::vector<Replica*> behind = AwakeBehind(wait.version());
  std::erase_if(behind, [&](const Replica* replica) {
    return wait.staged() && prefetch_.Done(replica->ranks(), wait.version(), now);
  });
  return behind;
}

void Trainer::AnswerWaits(Time now) {
  // Giving up on a replica ends every rank's wait for it alike, whenever each wait began.
  std::map<std::pair<uint64_t, bool>, std::optional<pb::Outcome>> verdicts;
  for (const auto& [rank, member] : ranks_.members()) {
    if (!member.call || member.call->kind() != pb::Call::WAIT) continue;
    const uint64_t version = member.call->version();
    std::optional<pb::Outcome>& verdict = verdicts[{version, member.call->staged()}];
    if (verdict) continue;
    if (version > sync_.committed() && version <= member.seen) {
      if (sync_.recovering) continue;
      verdict = Failed(Unavailable("cannot wait for version ", version,
                                   ", which was lost when an agent restarted. Publish again."));
    } else if (version > sync_.committed()) {
      verdict =
          Failed(SpecError("cannot wait for version ", version, ": the newest is ", sync_.committed(), "."));
    } else if (const std::vector<Replica*> behind = Awaited(*member.call, now);
               behind.empty() || version == 0) {
      verdict.emplace();
    } else if (now >= member.called_at + sync_.spec.timeout) {
      verdict = Failed(Timeout(GiveUpOn(behind),
                               member.call->staged() ? " did not stage version " : " did not reach version ",
                               version, " within ", ToString(sync_.spec.timeout), "."));
    }
  }
  for (auto& [rank, member] : ranks_.members()) {
    if (!member.call || member.call->kind() != pb::Call::WAIT) continue;
    if (const std::optional<pb::Outcome>& verdict = verdicts[{member.call->version(), member.call->staged()}])
      ranks_.Answer(member, *verdict);
  }
}

}  // namespace weightsync::coordinator
