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
  const uint64_t base_as_of = std::exchange(base_as_of_, 0);
  pb::Hook hook;
  hook.set_lora(fill.lora());
  hook.set_adamw(fill.adamw());
  if (fill.adamw()) {
    for (const auto& [shard, dtype] : node_->source().Casts(id_)) {
      pb::Cast& cast = *hook.add_casts();
      cast.set_shard(shard);
      cast.set_dtype(dtype);
    }
  }
  const absl::StatusOr<pb::Ack> ack = port_.pump->RunHook(pb::Hook::PREPARE, wait, hook);
  if (!ack.ok()) return ack.status();
  if (std::optional<Published> deferred =
          fill.defer() ? node_->source().Defer(id_, fill.version()) : std::nullopt) {
    node_->origin().SetStanding(id_, fill.version());
    return *std::move(deferred);
  }
  absl::StatusOr<Published> published = node_->source().Publish(
      id_, port_, fill.version(), ack->base_touched() ? 0 : base_as_of, ack->marks(), wait);
  if (!published.ok()) return published;
  published->done.set_adapter(ack->adapter());
  if (fill.lora() == pb::Hook::ADAPTER) base_as_of_ = fill.version();
  return published;
}

// It lasts as long as the client's `with` block, and the node's origin does the work.
absl::StatusOr<pb::Report> Rank::Serve() {
  stops_.Pop();
  RETURN_IF_ERROR(exchange_->interrupt.status());
  return pb::Report();
}

}  // namespace weightsync
