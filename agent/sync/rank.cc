#include "agent/sync/rank.h"

#include "agent/sync/coordinator/admission.h"
#include "agent/sync/coordinator/board.h"
#include "agent/sync/report.h"
#include "common/random_id.h"

namespace weightsync {
namespace {

// A join waits only for the coordinator itself, so a longer silence means that it is not there.
constexpr std::chrono::seconds kJoinTimeout(10);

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
      sink_(node_->sink_context(), id_, port_) {}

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
  absl::StatusOr<pb::Report> report = Run(call);
  if (exchange_ != nullptr && (!report.ok() || call.kind() == pb::Call::SERVE)) {
    pb::Event event;
    *event.mutable_cancel() = ToFailure(report.status());
    node_->link().Send(id_, *exchange_, std::move(event));
  }
  if (std::exchange(in_round_, false) && !report.ok()) {
    sink_.Forget();
    Stand(0, false);
    node_->link().SetHolds(id_, 0);
  }
  CountCall(call, report, node_->stats());

  // The client must have finished with the window before it is told that the call is over.
  const bool waited = absl::IsDeadlineExceeded(report.status());
  const absl::Status settled = port_.pump->Shut(Clock::now() + (waited ? Duration(kGrace) : spec_->timeout));
  if (report.ok() && !settled.ok()) report = settled;
  if (!report.ok()) {
    channel_->SendFailure(report.status());
    return settled.ok();
  }
  pb::ToRank message;
  *message.mutable_report() = *std::move(report);
  channel_->Send(message);
  return true;
}

absl::StatusOr<pb::Report> Rank::Run(const pb::Call& call) {
  if (!pb::Call::Kind_IsValid(call.kind()) || is_trainer() == (call.kind() == pb::Call::UPDATE)) {
    return Unavailable(port_.name, " made a call that is not its role's.");
  }
  if (call.has_layout()) {
    absl::StatusOr<Layout> layout = ParseLayout(call.layout());
    if (!layout.ok()) return layout.status();
    port_.layout = std::make_shared<Layout>(*std::move(layout));
    port_.pump->ForgetRegions();
    sink_.DropPlan();
  }
  if (call.moved()) sink_.Forget();
  if (is_trainer()) node_->origin().AddRank(id_, port_);
  SendProgress();  // Before any batch: it tells the client that its call was taken.
  port_.pump->Open();
  exchange_ = node_->link().Call(id_, call, sink_.plan_key());

  if (call.kind() == pb::Call::UPDATE) return Update();
  if (call.kind() == pb::Call::PUBLISH) return Publish();
  if (call.kind() == pb::Call::SERVE) return Serve();
  RETURN_IF_ERROR(NextDirective().status());
  return pb::Report();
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

    const Wait wait{Clock::now() + spec_->timeout, exchange_->interrupt};
    absl::StatusOr<Published> result = node_->source().Publish(id_, port_, directive->fill().version(), wait);
    if (!result.ok()) return result.status();
    published = *std::move(result);
    stopwatch.Lap("encode");
    SendDone(published.done);
  }
}

// It lasts as long as the client's `with` block, and the node's origin does the work.
absl::StatusOr<pb::Report> Rank::Serve() {
  stops_.Pop();
  RETURN_IF_ERROR(exchange_->interrupt.status());
  return pb::Report();
}

absl::StatusOr<pb::Report> Rank::Update() {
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
      const uint64_t version = directive->outcome().version();
      if (version != 0) {
        sink_.Reached(version);
        node_->link().SetHolds(id_, version);
      }
      Stand(version, version != 0);
      pb::Report report = UpdateReport(directive->outcome(), tally, *spec_, verified, node_->stats());
      report.set_elements(sink_.elements());
      return report;
    }
    const Wait wait{deadline.value_or(Clock::now() + spec_->timeout), exchange_->interrupt};
    deadline = wait.deadline;
    if (directive->has_round()) {
      in_round_ = true;
      verified = directive->round().verify();
      RETURN_IF_ERROR(RunRound(directive->round(), paused, wait, tally));
    } else {
      RETURN_IF_ERROR(RunHook(pb::Hook::AFTER_UPDATE, wait));
      tally.stopwatch.Lap("after_update");
      SendDone({});
    }
  }
}

absl::Status Rank::RunRound(const pb::Round& round, bool& paused, const Wait& wait, Tally& tally) {
  // First of all and on every rank alike, because a hook may be a collective.
  if (round.write() && !std::exchange(paused, true)) {
    Stand(held_, false);
    node_->link().SetHolds(id_, 0);
    RETURN_IF_ERROR(RunHook(pb::Hook::BEFORE_UPDATE, wait));
    tally.stopwatch.Lap("before_update");
  }
  absl::StatusOr<pb::Done> done = sink_.Run(round, wait, tally);
  if (!done.ok()) return done.status();
  done->set_repaired(tally.first_repaired);
  SendDone(*done);
  return absl::OkStatus();
}

absl::Status Rank::RunHook(pb::Hook::Kind kind, const Wait& wait) {
  const absl::StatusOr<bool> moved = port_.pump->RunHook(kind, wait);
  if (!moved.ok()) return moved.status();
  sink_.Age();
  if (*moved) sink_.Forget();
  return absl::OkStatus();
}

void Rank::Stand(uint64_t version, bool ready) {
  held_ = version;
  node_->SetStanding(id_, Standing{join_.group(), join_.replica(), version, ready});
}

}  // namespace weightsync
