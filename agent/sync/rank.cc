#include "agent/sync/rank.h"

#include "agent/sync/coordinator/admission.h"
#include "agent/sync/coordinator/board.h"
#include "agent/sync/report.h"
#include "common/random_id.h"

namespace weightsync {
namespace {

// A join waits only for the coordinator itself, so a longer silence means that it is not there.
constexpr std::chrono::seconds kJoinTimeout(10);

bool IsTrainers(pb::Call::Kind kind) {
  return kind == pb::Call::PUBLISH || kind == pb::Call::WAIT || kind == pb::Call::SERVE;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Join(std::shared_ptr<Node> node, std::shared_ptr<Channel> channel,
                                                 pb::Join join) {
  const std::shared_ptr<const Spec> spec = node->spec();
  CompleteJoin(*spec, join);
  RETURN_IF_ERROR(CheckJoin(*spec, join));
  absl::StatusOr<Layout> layout = ParseLayout(join.layout());
  if (!layout.ok()) return layout.status();
  const std::string name = RankName(join);
  absl::StatusOr<std::unique_ptr<Window>> window = node->CreateWindow(name);
  if (!window.ok()) return window.status();
  Port port{name, std::make_shared<Layout>(*std::move(layout)),
            std::make_shared<Pump>(channel, *std::move(window), node->pool(), name)};

  pb::Join identity = join;
  identity.clear_layout();
  std::unique_ptr<Rank> rank(
      new Rank(std::move(node), std::move(channel), std::move(identity), std::move(port)));
  const Time deadline = Clock::now() + std::min<Duration>(spec->timeout + kGrace, kJoinTimeout);
  // The client is told at once. If only the agent knew, a restart would let the client join again.
  const auto on_superseded = [&channel = *rank->channel_](const absl::Status& cause) {
    channel.SendFailure(cause);
    channel.StopReceiving();
  };
  RETURN_IF_ERROR(rank->node_->link().Join(rank->id_, join, deadline, on_superseded));
  if (!rank->is_trainer()) rank->Stand(0, false);
  return rank;
}

Rank::Rank(std::shared_ptr<Node> node, std::shared_ptr<Channel> channel, pb::Join join, Port port)
    : node_(std::move(node)),
      channel_(std::move(channel)),
      join_(std::move(join)),
      id_(RandomId()),
      port_(std::move(port)),
      sink_(node_->sink_context(), id_, port_),
      auditor_(node_->account(), port_, sink_, node_->sink_context().kernels, join_.rank()) {}

Rank::~Rank() {
  node_->link().Leave(id_);
  node_->origin().RemoveRank(id_);
  node_->SetStanding(id_, std::nullopt);
}

pb::Joined Rank::Greeting() const {
  pb::Joined joined;
  joined.set_slots(port_.pump->window().slots());
  joined.set_slot_bytes(port_.pump->window().slot_bytes());
  joined.set_group(join_.group());
  joined.set_replica(join_.replica());
  joined.set_timeout_seconds(Seconds(node_->spec()->timeout));
  return joined;
}

void Rank::Abandon(const absl::Status& cause) {
  const absl::Status gone = Unavailable(port_.name, " is gone: ", cause.message());
  port_.pump->Break(gone);
  node_->link().Evict(id_, gone);
  stops_.Close();
}

bool Rank::Answer(const pb::Call& call) {
  spec_ = node_->spec();
  exchange_ = nullptr;
  scrambled_in_call_ = false;
  absl::StatusOr<pb::Report> report = Run(call);
  if (exchange_ != nullptr && (!report.ok() || call.kind() == pb::Call::SERVE)) {
    pb::Event event;
    *event.mutable_cancel() = ToFailure(report.status());
    node_->link().Send(id_, *exchange_, std::move(event));
  }
  if (call.kind() == pb::Call::UPDATE) auditor_.EndUpdate(report.ok() && in_round_);
  if (std::exchange(in_round_, false) && !report.ok()) Doubt();
  std::optional<pb::CheckReport> check = std::exchange(auditor_.report(), std::nullopt);
  if (check && absl::IsDataLoss(report.status())) check->set_result("failed");
  CountCall(call, report, node_->stats());
  CountChecks(call, report, check, node_->stats());

  const absl::Status settled = Settle(absl::IsDeadlineExceeded(report.status()));
  auditor_.Expire();
  if (report.ok() && !settled.ok()) report = settled;
  if (!report.ok()) {
    channel_->SendFailure(report.status(), check ? &*check : nullptr);
    return settled.ok();
  }
  pb::ToRank message;
  if (check) *report->mutable_check() = *std::move(check);
  *message.mutable_report() = *std::move(report);
  channel_->Send(message);
  return true;
}

absl::Status Rank::Settle(bool timed_out) {
  Pump& pump = *port_.pump;
  RETURN_IF_ERROR(pump.Shut(Clock::now() + (timed_out ? Duration(kGrace) : spec_->timeout)));
  if (!scrambled_in_call_ || !auditor_.needs_healing()) return absl::OkStatus();
  // The call's own interrupt has been raised. If this fails too, the next update tries again.
  Interrupt never;
  const Wait wait{Clock::now() + spec_->timeout, never};
  pump.Open();
  auditor_.Heal({*spec_, wait}).IgnoreError();
  return pump.Shut(wait.deadline);
}

absl::StatusOr<pb::Report> Rank::Run(pb::Call call) {
  if (!pb::Call::Kind_IsValid(call.kind()) || is_trainer() != IsTrainers(call.kind())) {
    return Unavailable(port_.name, " made a call that is not its role's.");
  }
  if (call.has_layout()) {
    absl::StatusOr<Layout> layout = ParseLayout(call.layout());
    if (!layout.ok()) return layout.status();
    port_.layout = std::make_shared<Layout>(*std::move(layout));
    port_.loaded = 0;
    port_.pump->ForgetRegions();
    sink_.DropPlan();
  }
  if (call.moved()) sink_.Forget();
  if (is_trainer()) node_->origin().AddRank(id_, port_);
  SendProgress();  // Before any batch: it tells the client that its call was taken.
  port_.pump->Open();
  if (auditor_.needs_healing()) call.clear_doubt();
  exchange_ = node_->link().Call(id_, call, sink_.plan_key());

  if (call.kind() == pb::Call::UPDATE) return Update(call.fresh());
  if (call.kind() == pb::Call::PUBLISH) return Publish();
  if (call.kind() == pb::Call::SERVE) return Serve();
  RETURN_IF_ERROR(NextDirective().status());
  return call.kind() == pb::Call::WAIT ? pb::Report() : Check(call.kind());
}

void Rank::SendProgress() {
  pb::ToRank message;
  message.mutable_progress()->set_timeout_seconds(Seconds(spec_->timeout));
  channel_->Send(message);
}

absl::StatusOr<pb::Directive> Rank::NextDirective() {
  std::optional<pb::Directive> directive =
      exchange_->directives.Pop(Clock::now() + spec_->timeout + 3 * kGrace);
  if (!directive) {
    RETURN_IF_ERROR(exchange_->interrupt.status());
    return Timeout("the coordinator at ", node_->link().coordinator(), " did not answer within ",
                   ToString(spec_->timeout), ".");
  }
  if (!directive->has_outcome()) SendProgress();
  return *std::move(directive);
}

void Rank::SendDone(const pb::Done& done) {
  SendProgress();
  pb::Event event;
  *event.mutable_done() = done;
  node_->link().Send(id_, *exchange_, std::move(event));
}

absl::StatusOr<pb::Report> Rank::Publish() {
  Stopwatch stopwatch;
  Published published;
  const char* stage = "wait";
  while (true) {
    const absl::StatusOr<pb::Directive> directive = NextDirective();
    if (!directive.ok()) return directive.status();
    stopwatch.Lap(stage);
    if (directive->has_outcome())
      return PublishReport(directive->outcome(), published, stopwatch, node_->stats());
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
  const absl::StatusOr<pb::Ack> ack = port_.pump->RunHook(pb::Hook::PREPARE, wait, hook);
  if (!ack.ok()) return ack.status();
  absl::StatusOr<Published> published =
      node_->source().Publish(id_, port_, fill.version(), ack->base_touched() ? 0 : base_as_of, wait);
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

absl::StatusOr<pb::Report> Rank::Update(bool fresh) {
  Tally tally;
  bool paused = false;
  bool verified = false;
  std::optional<Time> deadline;
  sink_.Age();
  while (true) {
    const absl::StatusOr<pb::Directive> directive = NextDirective();
    if (!directive.ok()) return directive.status();
    tally.stopwatch.Lap("wait");
    if (directive->has_outcome()) {
      const pb::Outcome& outcome = directive->outcome();
      if (outcome.version() != 0) {
        sink_.Reached(outcome.version());
        node_->link().SetHolds(id_, outcome.version());
      }
      Stand(outcome.version(), outcome.version() != 0);
      if (auto& check = auditor_.report()) check->set_result(outcome.audit());
      const char* proof = !verified ? "no" : port_.loaded > 0 ? "loader-input" : "memory";
      pb::Report report = UpdateReport(outcome, tally, *spec_, proof, node_->stats());
      report.set_elements(sink_.elements());
      return report;
    }
    // Each audit has a timeout of its own.
    if (directive->round().has_audit() && !auditor_.auditing()) deadline.reset();
    const Wait wait{deadline.value_or(Clock::now() + spec_->timeout), exchange_->interrupt};
    deadline = wait.deadline;
    if (directive->has_round()) {
      const pb::Round& round = directive->round();
      in_round_ = true;
      verified = round.verify();
      RETURN_IF_ERROR(RunRound(round, round.write() && !std::exchange(paused, true), fresh, wait, tally));
    } else {
      paused = false;
      RETURN_IF_ERROR(Finish(directive->finish(), wait, tally));
    }
  }
}

absl::Status Rank::RunRound(const pb::Round& round, bool first_write, bool fresh, const Wait& wait,
                            Tally& tally) {
  // First of all and on every rank alike, because a hook may be a collective.
  if (first_write) {
    Stand(held_, false);
    node_->link().SetHolds(id_, 0);
    RETURN_IF_ERROR(RunHook(pb::Hook::BEFORE_UPDATE, wait));
    tally.stopwatch.Lap("before_update");
    RETURN_IF_ERROR(auditor_.BeforeWrite({*spec_, wait}));
  }
  if (round.has_plan()) RETURN_IF_ERROR(Replan(round, wait));
  if (round.has_audit()) {
    scrambled_in_call_ = true;
    RETURN_IF_ERROR(auditor_.Begin(round.audit(), fresh, {*spec_, wait}));
    tally.stopwatch.Lap("reset");
  }
  absl::StatusOr<pb::Done> done = sink_.Run(round, auditor_.rescue(), wait, tally);
  if (!done.ok()) return done.status();
  done->set_repaired(tally.first_repaired);
  SendDone(*done);
  return absl::OkStatus();
}

absl::Status Rank::Replan(const pb::Round& round, const Wait& wait) {
  if (port_.layout->loader) {
    const absl::StatusOr<Layout> loaded = ParseLayout(round.plan().loaded());
    if (!loaded.ok()) return loaded.status();
    sink_.DropPlan();
    Layout own = *port_.layout;
    own.shards.resize(own.shards.size() - port_.loaded);
    port_.layout = std::make_shared<Layout>(Concatenate(own, *loaded));
    port_.loaded = loaded->shards.size();
    pb::Hook hook;
    *hook.mutable_layout() = round.plan().loaded();
    RETURN_IF_ERROR(RunHook(pb::Hook::ALLOCATE, wait, std::move(hook)));
  }
  return sink_.Replan(round.plan(), round.plan_key());
}

absl::Status Rank::Finish(const pb::Finish& finish, const Wait& wait, Tally& tally) {
  pb::Hook hook;
  hook.set_adapter(finish.adapter());
  RETURN_IF_ERROR(RunHook(pb::Hook::AFTER_UPDATE, wait, std::move(hook)));
  tally.stopwatch.Lap("after_update");
  pb::Done done;
  if (auditor_.auditing()) {
    absl::StatusOr<pb::Finding> finding = auditor_.Conclude({*spec_, wait});
    if (!finding.ok()) return finding.status();
    *done.mutable_finding() = *std::move(finding);
    tally.stopwatch.Lap("compare");
  }
  SendDone(done);
  return absl::OkStatus();
}

absl::Status Rank::RunHook(pb::Hook::Kind kind, const Wait& wait, pb::Hook hook) {
  const absl::StatusOr<pb::Ack> ack = port_.pump->RunHook(kind, wait, std::move(hook));
  if (!ack.ok()) return ack.status();
  sink_.Age();
  if (ack->moved()) sink_.Forget();
  return absl::OkStatus();
}

absl::StatusOr<pb::Report> Rank::Check(pb::Call::Kind kind) {
  if (kind == pb::Call::RESET || kind == pb::Call::RESTORE) Doubt();
  const Wait wait{Clock::now() + spec_->timeout, exchange_->interrupt};
  RETURN_IF_ERROR(auditor_.Run(kind, {*spec_, wait}));
  return pb::Report();
}

void Rank::Doubt() {
  sink_.Forget();
  Stand(0, false);
  node_->link().SetHolds(id_, 0);
}

void Rank::Stand(uint64_t version, bool ready) {
  held_ = version;
  node_->SetStanding(id_, Standing{join_.group(), join_.replica(), version, ready});
}

}  // namespace weightsync
