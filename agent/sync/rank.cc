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
  absl::StatusOr<std::unique_ptr<Window>> window = node->CreateWindow(name, join);
  if (!window.ok()) return window.status();
  Port port{name, std::make_shared<Layout>(*std::move(layout)),
            std::make_shared<Pump>(channel, *std::move(window), node->pool(), name),
            NumaNodeOf(join.device())};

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
  const auto gone = [&channel = *rank->channel_] { return channel.HungUp(); };
  RETURN_IF_ERROR(rank->node_->link().Join(rank->id_, join, deadline, {gone, on_superseded}));
  if (!rank->is_trainer()) rank->Stand(0, false);
  return rank;
}

Rank::Rank(std::shared_ptr<Node> node, std::shared_ptr<Channel> channel, pb::Join join, Port port)
    : node_(std::move(node)),
      channel_(std::move(channel)),
      join_(std::move(join)),
      id_(RandomId()),
      port_(std::move(port)),
      attachment_(*node_, id_, port_),
      sink_(node_->sink_context(), id_, port_),
      auditor_(node_->account(), port_, sink_, node_->sink_context().kernels, join_.rank()),
      offloader_(*node_, id_, join_, port_, sink_) {
  node_->SetLookahead(id_, &lookahead_);
}

Rank::~Rank() {
  node_->SetLookahead(id_, nullptr);
  node_->source().SetNumaNode(id_, std::nullopt);
  node_->link().Leave(id_);
  node_->origin().RemoveRank(id_);
  node_->SetStanding(id_, std::nullopt);
  if (is_trainer()) node_->Inherit(attachment_.seat());
}

pb::Joined Rank::Greeting() const {
  pb::Joined joined;
  joined.set_window_bytes(port_.pump->window().bytes());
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

bool Rank::Answer(const pb::Call& call, Observer observer) {
  spec_ = node_->spec();
  exchange_ = nullptr;
  scrambled_in_call_ = false;
  const Time start = Clock::now();
  port_.pump->Record(call.timeline() ? std::make_unique<Timeline>() : nullptr);
  absl::StatusOr<pb::Report> report = Run(call);
  if (is_trainer() && call.kind() == pb::Call::PUBLISH)
    node_->stats().Observe(metric::kTrainerStall, Seconds(Clock::now() - start));
  if (exchange_ != nullptr && (!report.ok() || call.kind() == pb::Call::SERVE)) {
    pb::Event event;
    *event.mutable_cancel() = ToFailure(report.status());
    node_->link().Send(id_, *exchange_, std::move(event));
  }
  if (call.kind() == pb::Call::UPDATE) auditor_.EndUpdate(report.ok() && in_round_);
  sink_.DropPrepared();
  if (std::exchange(in_round_, false) && !report.ok()) Doubt();
  std::optional<pb::CheckReport> check = std::exchange(auditor_.report(), std::nullopt);
  if (check && absl::IsDataLoss(report.status())) check->set_result("failed");
  if (report.ok() && (call.kind() == pb::Call::PUBLISH || call.kind() == pb::Call::UPDATE))
    ReportAttachment(attachment_, *report, node_->stats());
  if (report.ok() && call.kind() == pb::Call::PUBLISH) ReportUnsaved(node_->versions().Unsaved(), *report);
  CountCall(call, report, node_->stats());
  CountChecks(call, report, check, node_->stats());

  const absl::Status settled = Settle(absl::IsDeadlineExceeded(report.status()));
  auditor_.Expire();
  if (report.ok() && !settled.ok()) report = settled;
  const std::unique_ptr<Timeline> timeline = port_.pump->Record(nullptr);
  observer(call, report);
  if (!report.ok()) {
    channel_->SendFailure(report.status(), check ? &*check : nullptr);
    return settled.ok();
  }
  if (timeline != nullptr) {
    timeline->MoveTo(*report);
  } else {
    report->clear_spans();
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
  const bool attach = call.kind() == pb::Call::ATTACH;
  if (!pb::Call::Kind_IsValid(call.kind()) || (!attach && is_trainer() != IsTrainers(call.kind()))) {
    return Unavailable(port_.name, " made a call that is not its role's.");
  }
  if (call.has_layout()) {
    absl::StatusOr<Layout> layout = ParseLayout(call.layout());
    if (!layout.ok()) return layout.status();
    port_.layout = std::make_shared<Layout>(*std::move(layout));
    port_.loaded = 0;
    port_.loading = pb::SinkPlan::ADAPTER;
    sink_.DropPlan();
  }
  if (call.moved()) sink_.Forget();
  // An offloaded rank's tensors will come back to where they were.
  if (call.has_device() || !call.offloaded()) {
    port_.pump->SetOnGpu(call.has_device());
    port_.numa_node = NumaNodeOf(call.device());
  }
  if (is_trainer()) node_->source().SetNumaNode(id_, port_.numa_node);
  if (is_trainer() && !call.offloaded()) node_->origin().AddRank(id_, port_);
  if (is_trainer() && call.offloaded()) node_->origin().RemoveRank(id_);
  SendProgress();  // Before any batch: it tells the client that its call was taken.
  RETURN_IF_ERROR(attachment_.Follow(call, spec_->timeout));
  if (attach) return pb::Report();
  if (call.has_device()) SendProgress();  // A self-test may have taken half the timeout.
  port_.pump->Open();

  const pb::Call::Kind kind = call.kind();
  // "Nothing has been published" is no answer for an engine whose memory is gone.
  if (kind == pb::Call::UPDATE && call.offloaded() && call.version() == 0 && !offloader_.HoldOwnLoad())
    call.set_version(1);
  // Until it is sure to go ahead, a call of the rank's own is no more to the coordinator than a snapshot.
  if (!is_trainer() && kind != pb::Call::UPDATE) call.set_kind(pb::Call::SNAPSHOT);
  exchange_ = node_->link().Call(id_, call, sink_.plan_key());
  call.set_kind(kind);

  if (kind == pb::Call::UPDATE) return Update(call);
  if (kind == pb::Call::PUBLISH) return Publish();
  if (kind == pb::Call::SERVE) return Serve();
  const absl::StatusOr<pb::Directive> answer = NextDirective();
  if (!answer.ok()) return answer.status();
  return kind == pb::Call::WAIT ? pb::Report() : RunAlone(call, answer->outcome());
}

absl::Status Rank::Sample(pb::Hook hook, const Wait& wait, pb::Done& done) {
  absl::StatusOr<pb::Ack> ack = port_.pump->RunHook(pb::Hook::SAMPLE, wait, std::move(hook));
  if (ack.ok()) done.mutable_samples()->Swap(ack->mutable_samples());
  return ack.status();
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

void Rank::Stand(uint64_t version, bool ready) {
  held_ = version;
  node_->SetStanding(id_, Standing{join_.group(), join_.replica(), version, ready});
}

}  // namespace weightsync
