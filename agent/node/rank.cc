#include "agent/node/rank.h"

#include "agent/coordinator/admission.h"
#include "agent/coordinator/sync_state.h"

namespace weightsync::node {

// A join waits only for the coordinator itself, so a longer silence means that it is not there.
constexpr std::chrono::seconds kJoinTimeout(10);

class Rank::Call final : public RankCall {
 public:
  explicit Call(Rank& rank) : RankCall(rank.node_->spec()), rank_(rank) {}

  void Begin(const pb::Call& request) {
    pending_.push_back(coordinator_.Call(rank_.id_, request, rank_.engine_ ? rank_.engine_->plan_key() : 0));
  }
  void Cancel(const absl::Status& cause) {
    pb::Event event;
    *event.mutable_cancel() = ToFailure(cause);
    if (!pending_.empty()) Send(std::move(event));
  }
  // Tells the client that its call is alive.
  void SendProgress() {
    pb::ToRank message;
    message.mutable_progress()->set_timeout_seconds(Seconds(spec().timeout));
    rank_.channel_->Send(message);
  }

  Wait NewWait() override { return {Clock::now() + spec().timeout, pending_.back()->interrupt}; }

  absl::StatusOr<pb::Directive> NextDirective() override {
    std::optional<pb::Directive> directive =
        pending_.back()->directives.Pop(Clock::now() + spec().timeout + 3 * coordinator::kGrace);
    if (!directive) {
      RETURN_IF_ERROR(pending_.back()->interrupt.status());
      return Timeout("the coordinator at ", coordinator_.address(), " did not answer within ",
                     ToString(spec().timeout), ".");
    }
    if (!directive->has_outcome()) SendProgress();
    return *std::move(directive);
  }

  void SendDone(pb::Done done) override {
    SendProgress();
    pb::Event event;
    *event.mutable_done() = std::move(done);
    Send(std::move(event));
  }

  absl::Status Withdraw(pb::Call::Kind kind, uint64_t secured) override {
    pb::Call request;
    request.set_kind(kind);
    request.set_version(secured);
    request.set_offloaded(kind == pb::Call::OFFLOAD);
    Begin(request);
    RETURN_IF_ERROR(NextDirective().status());
    rank_.ShowVersion(0, false);
    return absl::OkStatus();
  }

  void SetVersion(uint64_t version, bool ready) override {
    rank_.ShowVersion(version, ready);
    coordinator_.SetHolds(rank_.id_, ready ? version : 0);
  }

 private:
  void Send(pb::Event event) {
    event.set_member(rank_.id_);
    event.set_sequence(pending_.back()->sequence);
    coordinator_.Send(std::move(event));
  }

  Rank& rank_;
  CoordinatorClient& coordinator_ = rank_.node_->coordinator();
  // The last is the present one. A Wait may still refer to the one before a Withdraw.
  std::vector<std::shared_ptr<PendingCall>> pending_;
};

absl::StatusOr<std::unique_ptr<Rank>> Rank::Join(std::shared_ptr<Node> node,
                                                 std::shared_ptr<window::Channel> channel, pb::Join join) {
  const std::shared_ptr<const Spec> spec = node->spec();
  coordinator::CompleteJoin(*spec, join);
  RETURN_IF_ERROR(coordinator::CheckJoin(*spec, join));
  ASSIGN_OR_RETURN(Layout layout, plan::ParseLayout(join.layout()));
  const std::string name = coordinator::RankName(join);
  const std::optional<uint32_t> numa_node = window::NumaNodeOf(join.device());
  ThreadPool& pool = node->services().pool;
  ASSIGN_OR_RETURN(auto window, window::CreateHostWindow(node->account().Near(numa_node), name, pool.size(),
                                                         join.has_device()));
  RankMemory memory{name, std::make_shared<Layout>(std::move(layout)),
                    std::make_shared<window::Pump>(channel, std::move(window), pool, name), numa_node};

  pb::Join identity = join;
  identity.clear_layout();
  std::unique_ptr<Rank> rank(
      new Rank(std::move(node), std::move(channel), std::move(identity), std::move(memory)));
  const Time deadline = Clock::now() + std::min<Duration>(spec->timeout + coordinator::kGrace, kJoinTimeout);
  // The client is told at once. If only the agent knew, a restart would let the client join again.
  const auto on_superseded = [&channel = *rank->channel_](const absl::Status& cause) {
    channel.SendFailure(cause);
    channel.StopReceiving();
  };
  const auto gone = [&channel = *rank->channel_] { return channel.HungUp(); };
  RETURN_IF_ERROR(rank->node_->coordinator().Join(rank->id_, join, deadline, {gone, on_superseded}));
  if (rank->engine_) rank->ShowVersion(0, false);
  return rank;
}

Rank::Rank(std::shared_ptr<Node> node, std::shared_ptr<window::Channel> channel, pb::Join join,
           RankMemory memory)
    : node_(std::move(node)),
      channel_(std::move(channel)),
      join_(std::move(join)),
      memory_(std::move(memory)) {
  if (join_.role() == pb::Join::TRAINER) {
    trainer_.emplace(node_->parts().store, node_->piece_server(), id_, memory_);
  } else {
    engine_.emplace(node_->parts(), id_, join_, memory_, *node_->spec());
    node_->SetLookahead(id_, &lookahead_);
  }
}

Rank::~Rank() {
  node_->SetLookahead(id_, nullptr);
  node_->coordinator().Leave(id_);
  node_->SetReplicaVersion(id_, std::nullopt);
  if (trainer_) node_->Inherit(attachment_.context());
}

pb::Joined Rank::Greeting() const {
  pb::Joined joined;
  joined.set_window_bytes(memory_.pump->window().bytes());
  joined.set_group(join_.group());
  joined.set_replica(join_.replica());
  joined.set_timeout_seconds(Seconds(node_->spec()->timeout));
  return joined;
}

void Rank::Abandon(const absl::Status& cause) {
  const absl::Status gone = Unavailable(memory_.name, " is gone: ", cause.message());
  memory_.pump->Break(gone);
  node_->coordinator().Evict(id_, gone);
  stops_.Close();
}

void Rank::Prepare() {
  lookahead_.Run([&](uint64_t version, Interrupt& interrupt) {
    if (const VersionId committed = node_->committed(); engine_ && committed.number == version)
      engine_->Prepare(committed, node_->spec()->timeout, interrupt);
  });
}

bool Rank::Answer(pb::Call request, Observer observer) {
  const Time start = Clock::now();
  Call call(*this);
  memory_.pump->Record(request.timeline() ? std::make_unique<window::Timeline>() : nullptr);
  absl::StatusOr<pb::Report> report = Run(request, call);
  if (trainer_ && request.kind() == pb::Call::PUBLISH)
    node_->stats().Observe(metric::kTrainerStall, Seconds(Clock::now() - start));
  if (!report.ok() || request.kind() == pb::Call::SERVE) call.Cancel(report.status());
  std::optional<pb::CheckReport> check =
      engine_ ? engine_->End(request, report.status(), call) : std::nullopt;
  if (report.ok()) Complete(request, call, *report);
  node_->stats().CountCall(request, call, report);
  node_->stats().CountChecks(request, report, check);

  const absl::Status settled = Settle(call.spec(), absl::IsDeadlineExceeded(report.status()));
  Expire();
  if (report.ok() && !settled.ok()) report = settled;
  const std::unique_ptr<window::Timeline> timeline = memory_.pump->Record(nullptr);
  observer(request, report);
  if (!report.ok()) {
    channel_->SendFailure(report.status(), check ? &*check : nullptr);
    return settled.ok();
  }
  if (timeline != nullptr) timeline->MoveTo(*report);
  if (check) *report->mutable_check() = *std::move(check);
  pb::ToRank message;
  *message.mutable_report() = *std::move(report);
  channel_->Send(message);
  return true;
}

absl::StatusOr<pb::Report> Rank::Run(pb::Call& request, Call& call) {
  const pb::Call::Kind kind = request.kind();
  const bool trainers = kind == pb::Call::PUBLISH || kind == pb::Call::WAIT || kind == pb::Call::SERVE;
  if (!pb::Call::Kind_IsValid(kind) || (kind != pb::Call::ATTACH && trainer_.has_value() != trainers))
    return Unavailable(memory_.name, " made a call that is not its role's.");
  if (request.has_layout()) {
    ASSIGN_OR_RETURN(Layout layout, plan::ParseLayout(request.layout()));
    memory_.layout = std::make_shared<Layout>(std::move(layout));
    memory_.loaded = 0;
    memory_.loading = pb::EnginePlan::ADAPTER;
  }
  // An offloaded rank's tensors will come back to where they were.
  if (request.has_device() || !request.offloaded()) {
    memory_.pump->SetOnGpu(request.has_device());
    memory_.numa_node = window::NumaNodeOf(request.device());
  }
  if (trainer_) trainer_->Begin(request);
  if (engine_) engine_->Begin(request);
  call.SendProgress();  // Before any batch: it tells the client that its call was taken.
  RETURN_IF_ERROR(attachment_.Follow(request, call.spec().timeout));
  if (kind == pb::Call::ATTACH) return pb::Report();
  if (request.has_device()) call.SendProgress();  // A self-test may have taken half the timeout.
  memory_.pump->Open();

  // Until it is sure to go ahead, a call of an engine's own is no more to the coordinator than a snapshot.
  if (engine_ && kind != pb::Call::UPDATE) request.set_kind(pb::Call::SNAPSHOT);
  call.Begin(request);
  request.set_kind(kind);
  call.stopwatch = {};

  if (engine_) return engine_->Run(request, call, attachment_.window_gpu());
  if (trainer_ && kind == pb::Call::PUBLISH) return trainer_->Publish(call);
  // SERVE lasts as long as the client's `with` block, while the PieceServer does the work.
  if (kind == pb::Call::SERVE) stops_.Pop();
  RETURN_IF_ERROR(kind == pb::Call::SERVE ? call.NewWait().interrupt.status()
                                          : call.NextDirective().status());
  return pb::Report();
}

void Rank::Complete(const pb::Call& request, Call& call, pb::Report& report) {
  const bool publish = request.kind() == pb::Call::PUBLISH;
  if (publish || request.kind() == pb::Call::UPDATE) {
    report.set_on_device(attachment_.has_window());
    for (const pb::Reason& reason : attachment_.Reasons()) call.Explain(reason.code(), reason.detail());
  }
  if (const std::string cause = publish ? node_->services().versions.Unsaved() : ""; !cause.empty()) {
    call.Explain(
        pb::Reason::NOTE,
        "Version numbers may be used again after a restart, until the agent's --state-dir is mended: " +
            cause);
  }
  report.set_reason(call.reason);
  for (const auto& [stage, begin, end] : call.stopwatch.laps) {
    (*report.mutable_seconds())[stage] += Seconds(end - begin);
    if (request.timeline()) *report.add_spans() = window::SpanOf("stages", stage, begin, end);
  }
}

absl::Status Rank::Settle(const Spec& spec, bool timed_out) {
  window::Pump& pump = *memory_.pump;
  RETURN_IF_ERROR(pump.Shut(Clock::now() + (timed_out ? Duration(coordinator::kGrace) : spec.timeout)));
  if (!engine_ || !engine_->needs_healing()) return absl::OkStatus();
  Interrupt never;  // The call's own interrupt has been raised.
  const Wait wait{Clock::now() + spec.timeout, never};
  pump.Open();
  engine_->Heal(spec, wait);
  return pump.Shut(wait.deadline);
}

void Rank::ShowVersion(uint64_t version, bool ready) {
  node_->SetReplicaVersion(id_, ReplicaVersion{join_.group(), join_.replica(), version, ready});
}

}  // namespace weightsync::node
