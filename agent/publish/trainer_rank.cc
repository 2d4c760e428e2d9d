#include "agent/publish/trainer_rank.h"

#include "absl/cleanup/cleanup.h"

namespace weightsync::publish {
namespace {

pb::Report Report(const pb::Outcome& outcome, const Published& published, RankCall& call) {
  const pb::Filled& filled = published.filled;
  pb::Report report;
  report.set_version(outcome.version());
  if (outcome.has_step()) report.set_step(outcome.step());
  report.set_verified("no");
  report.set_wire_bytes(filled.wire_bytes());
  report.set_mode(outcome.delta() ? "delta" : "full");
  report.set_elements(published.elements);
  if (outcome.delta() && filled.undiffed() == 0) {
    report.set_changed(published.changed);
    call.compared = filled.diffed();
  }
  // The outcome speaks for all ranks, and each counts only its own fallbacks.
  call.Explain(pb::Reason::NOTE, outcome.reason().detail());
  for (const std::string& note : outcome.notes()) call.Explain(pb::Reason::NOTE, note);
  if (filled.bandwidth() > 0) call.Explain(pb::Reason::FAST_LINK);
  if (filled.has_unmarked()) call.Explain(pb::Reason::UNMARKED);
  if (filled.has_refusal() || filled.has_frozen_refusal()) call.Explain(pb::Reason::BUDGET);
  if (!published.refusal.ok())
    call.Explain(pb::Reason::BUDGET, absl::StrCat("Some pieces go whole: ", published.refusal.message()));
  return report;
}

}  // namespace

TrainerRank::~TrainerRank() {
  store_.store().SetNumaNode(member_, std::nullopt);
  server_.SetRank(member_, nullptr);
}

void TrainerRank::Begin(const pb::Call& request) {
  shards_.Follow();
  readable_ = !request.offloaded();
  store_.store().SetNumaNode(member_, memory_.numa_node);
  server_.SetRank(member_, readable_ ? &memory_ : nullptr);
}

absl::StatusOr<pb::Report> TrainerRank::Publish(RankCall& call) {
  std::optional<VersionWriter> writer;
  Published published;
  const absl::Cleanup moves_on = [this] { server_.SetDeferred(member_, 0); };
  for (const char* stage = "wait";;) {
    ASSIGN_OR_RETURN(const pb::Directive directive, call.NextDirective());
    call.stopwatch.Lap(stage);
    if (directive.has_outcome()) {
      // The version is committed whether or not this succeeds. Without it, a joiner waits for the next.
      if (writer && published.deferred) writer->Complete(call.NewWait()).IgnoreError();
      return Report(directive.outcome(), published, call);
    }
    stage = directive.has_fill() ? "commit" : "deliver";
    if (!directive.has_fill()) continue;
    writer.reset();
    ASSIGN_OR_RETURN(Attempt attempt, store_.AttemptAt(directive.fill().version()));
    ASSIGN_OR_RETURN(std::optional<pb::Maxima> maxima, Measure(directive.fill(), attempt, call));
    ASSIGN_OR_RETURN(published, Fill(directive.fill(), std::move(maxima),
                                     writer.emplace(store_, std::move(attempt), member_, memory_), call));
  }
}

absl::StatusOr<std::optional<pb::Maxima>> TrainerRank::Measure(const pb::Fill& fill, const Attempt& attempt,
                                                               RankCall& call) {
  const Wait wait = call.NewWait();
  std::shared_ptr<const RankPlan> plan;
  if (fill.measure()) {
    const auto found = attempt.ranks->find(member_);
    if (found == attempt.ranks->end()) return Unavailable(memory_.name, " was not sent its plan.");
    plan = {attempt.ranks, &found->second};
  }
  const bool outdated = shards_.Outdated(plan);
  if (outdated) {
    server_.SetRank(member_, nullptr);
    RETURN_IF_ERROR(memory_.pump->EndPasses(wait.deadline));
  }
  if (plan == nullptr) return std::nullopt;
  // Even a rank with no part runs the hook, as merging an adapter may be a collective.
  pb::Hook hook;
  hook.mutable_measure()->set_lora(fill.lora());
  if (outdated) *hook.mutable_measure()->mutable_quantizing() = plan->quantizing;
  ASSIGN_OR_RETURN(pb::Ack ack, memory_.pump->RunHook(std::move(hook), wait));
  if (outdated) RETURN_IF_ERROR(shards_.Adopt(plan));
  call.stopwatch.Lap("measure");
  pb::Done done;
  done.mutable_measured()->Swap(ack.mutable_measured());
  call.SendDone(std::move(done));
  ASSIGN_OR_RETURN(pb::Directive directive, call.NextDirective());
  if (!directive.has_maxima()) return Unavailable("version ", fill.version(), " was aborted.");
  call.stopwatch.Lap("exchange");
  return std::move(*directive.mutable_maxima());
}

absl::StatusOr<Published> TrainerRank::Fill(const pb::Fill& fill, std::optional<pb::Maxima> maxima,
                                            VersionWriter& writer, RankCall& call) {
  const Wait wait = call.NewWait();
  pb::Hook hook;
  pb::Hook::Prepare& prepare = *hook.mutable_prepare();
  prepare.set_lora(fill.lora());
  prepare.set_adamw(fill.adamw());
  if (maxima) *prepare.mutable_maxima() = *std::move(maxima);
  prepare.mutable_exclude()->Add(call.spec().exclude.begin(), call.spec().exclude.end());
  if (fill.adamw()) {
    for (const auto& [shard, dtype] : writer.Casts()) {
      pb::Cast& cast = *prepare.add_casts();
      cast.set_shard(shard);
      cast.set_dtype(dtype);
    }
  }
  ASSIGN_OR_RETURN(const pb::Ack ack, memory_.pump->RunHook(std::move(hook), wait));
  server_.SetRank(member_, readable_ ? &memory_ : nullptr);
  ASSIGN_OR_RETURN(Published published, writer.Write(ack.prepared().marks(), wait));
  pb::Done done;
  *done.mutable_filled() = published.filled;
  done.mutable_filled()->set_adapter(ack.prepared().adapter());
  if (!fill.sampled().empty()) {
    pb::Hook sample;
    *sample.mutable_sample()->mutable_shards() = fill.sampled();
    ASSIGN_OR_RETURN(pb::Ack sampled, memory_.pump->RunHook(std::move(sample), wait));
    done.mutable_samples()->Swap(sampled.mutable_samples());
  }
  if (published.deferred) server_.SetDeferred(member_, fill.version());
  call.stopwatch.Lap("encode");
  call.SendDone(std::move(done));
  return published;
}

}  // namespace weightsync::publish
