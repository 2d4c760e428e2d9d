// A trainer rank's calls.

#include "absl/cleanup/cleanup.h"
#include "agent/sync/rank.h"
#include "agent/sync/report.h"

namespace weightsync {

absl::StatusOr<pb::Report> Rank::Publish() {
  Stopwatch stopwatch;
  Published published;
  const char* stage = "wait";
  const absl::Cleanup moves_on = [this] { node_->origin().SetStanding(id_, 0); };
  while (true) {
    const absl::StatusOr<pb::Directive> directive = NextDirective();
    if (!directive.ok()) return directive.status();
    stopwatch.Lap(stage);
    if (directive->has_outcome()) {
      // The version is committed whether or not this succeeds. Without it, a joiner waits for the next.
      const Wait wait{Clock::now() + spec_->timeout, exchange_->interrupt};
      if (published.deferred)
        node_->source().Complete(id_, port_, directive->outcome().version(), wait).IgnoreError();
      return PublishReport(directive->outcome(), published, stopwatch, node_->stats());
    }
    stage = directive->has_fill() ? "commit" : "deliver";
    if (!directive->has_fill()) continue;

    absl::StatusOr<Published> result = Fill(directive->fill());
    if (!result.ok()) return result.status();
    published = *std::move(result);
    stopwatch.Lap("encode");
    SendDone(published.done);
  }
}

absl::StatusOr<Published> Rank::Fill(const pb::Fill& fill) {
  const Wait wait{Clock::now() + spec_->timeout, exchange_->interrupt};
  pb::Hook hook;
  hook.set_lora(fill.lora());
  hook.set_adamw(fill.adamw());
  hook.mutable_exclude()->Add(spec_->exclude.begin(), spec_->exclude.end());
  if (fill.adamw()) {
    for (const auto& [shard, dtype] : node_->source().Casts(id_)) {
      pb::Cast& cast = *hook.add_casts();
      cast.set_shard(shard);
      cast.set_dtype(dtype);
    }
  }
  const absl::StatusOr<pb::Ack> ack = port_.pump->RunHook(pb::Hook::PREPARE, wait, hook);
  if (!ack.ok()) return ack.status();
  Source& source = node_->source();
  std::optional<Published> deferred = fill.defer() ? source.Defer(id_, fill.version()) : std::nullopt;
  absl::StatusOr<Published> published =
      deferred ? *std::move(deferred) : source.Publish(id_, port_, fill.version(), ack->marks(), wait);
  if (!published.ok()) return published;
  pb::Done& done = published->done;
  done.set_adapter(ack->adapter());
  RETURN_IF_ERROR(source.SumCopies(id_, port_, wait, done));
  if (!fill.sampled().empty()) {
    pb::Hook sample;
    *sample.mutable_shards() = fill.sampled();
    RETURN_IF_ERROR(Sample(std::move(sample), wait, done));
  }
  if (published->deferred) node_->origin().SetStanding(id_, fill.version());
  return published;
}

// It lasts as long as the client's `with` block, and the node's origin does the work.
absl::StatusOr<pb::Report> Rank::Serve() {
  stops_.Pop();
  RETURN_IF_ERROR(exchange_->interrupt.status());
  return pb::Report();
}

}  // namespace weightsync
