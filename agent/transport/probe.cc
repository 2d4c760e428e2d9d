#include "agent/transport/probe.h"

#include "absl/cleanup/cleanup.h"
#include "agent/transport/download.h"
#include "common/rpc.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

constexpr std::chrono::milliseconds kProbeTime(1000);
constexpr std::chrono::milliseconds kLongestProbe(5000);
// A sixth of it, twice, is what a link gets to connect.
constexpr std::chrono::seconds kProbeTimeout(45);
// An agent that does not answer at all is given up sooner.
constexpr std::chrono::seconds kReachTimeout(5);
// It covers the GPU's self-test.
constexpr std::chrono::seconds kGpuTimeout(90);

// Zeros need no privacy, so every fabric counts as trusted.
std::shared_ptr<SyncContext> ProbeContext(memory::Ledger& ledger, Spec::Transport transport) {
  auto sync = std::make_shared<SyncContext>(Account{ledger, ""}, /*trusted_fabric=*/true);
  Spec spec;
  spec.transport = transport;
  spec.timeout = kProbeTimeout;
  sync->SetSpec(spec);
  return sync;
}

absl::Status SendZeros(SyncContext& sync, Gpu* gpu, Duration time, const BatchHandler& handler) {
  pb::PieceBatch batch;
  Payload payload;
  if (gpu != nullptr) {
    batch.add_deliveries()->mutable_on_device()->set_bytes(gpu->zeros()->bytes());
    payload.device = gpu->zeros();
  } else {
    ASSIGN_OR_RETURN(payload.host, sync.outgoing.Take(kBufferBytes));
    batch.add_deliveries()->add_sizes(payload.host_bytes = kBufferBytes);
  }
  for (const Time end = Clock::now() + time; Clock::now() < end;)
    RETURN_IF_ERROR(handler(pb::PieceBatch(batch), payload));
  return absl::OkStatus();
}

absl::Status Run(const std::shared_ptr<ReceiverSession>& session, const pb::PieceQuery& query,
                 Duration timeout, const BatchHandler& handler) {
  const auto group = std::make_shared<StreamGroup>();
  Download download(session, query, Clock::now() + timeout, group);
  std::optional<Outcome> outcome;
  while (!(outcome = download.Poll(handler))) group->Sleep(Clock::now() + kHeartbeat);
  const bool of_link = outcome->kind != pb::Ending::ANSWERED && outcome->kind != pb::Ending::REFUSED;
  return of_link ? outcome->status : FromGrpc(ToGrpc(outcome->status), session->peer());
}

}  // namespace

struct ProbeService::State {
  ~State() { sync->closing.Raise(absl::CancelledError("the probe has ended.")); }

  std::shared_ptr<SyncContext> sync;
  absl::Mutex mutex;
  std::shared_ptr<GpuContext> gpu ABSL_GUARDED_BY(mutex);
};

Service ProbeService::Find() {
  absl::MutexLock lock(&mutex_);
  std::shared_ptr<State> state = state_.lock();
  if (state == nullptr) {
    state_ = state = std::make_shared<State>();
    state->sync = ProbeContext(ledger_, Spec::Transport::kRdma);
    transport_.Equip(state->sync, nullptr);
  }
  const auto read = [this, state](const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                                  const BatchHandler& handler) {
    if (!query.has_probe_millis()) return Unavailable("a query must name its sync.");
    const std::chrono::milliseconds time(query.probe_millis());
    if (time.count() > 0) return SendZeros(*state->sync, gpu, std::min(time, kLongestProbe), handler);
    // A probe of no length has a GPU opened, for the NCCL link that comes next.
    ASSIGN_OR_RETURN(const std::shared_ptr<Gpu> opened, open_gpu_(wait));
    absl::MutexLock holding(&state->mutex);
    state->gpu = state->sync->gpus.Take(opened);
    return absl::OkStatus();
  };
  return {state->sync, read};
}

absl::StatusOr<Measurement> Measure(AgentTransport& transport, memory::Ledger& ledger,
                                    const std::string& address, pb::Transport by,
                                    const std::shared_ptr<Gpu>& gpu) {
  const std::shared_ptr<SyncContext> sync = ProbeContext(ledger, Spec::Transport::kRdma);
  const absl::Cleanup close = [&] { sync->closing.Raise(absl::CancelledError("the probe has ended.")); };
  const std::shared_ptr<GpuContext> own = gpu != nullptr ? sync->gpus.Take(gpu) : nullptr;
  Chooser chooser(transport.Equip(sync, nullptr), address);
  const auto run = [&](const Chooser::Way& way, const pb::PieceQuery& query, Duration timeout,
                       const BatchHandler& handler) {
    const std::shared_ptr<ReceiverSession> session = chooser.TakeSession(way);
    chooser.KeepSession(way, session);
    return Run(session, query, timeout, handler);
  };
  const BatchHandler ignore = [](pb::PieceBatch&&, const Payload&) { return absl::OkStatus(); };
  pb::PieceQuery query;
  query.mutable_connect();
  RETURN_IF_ERROR(run({}, query, kReachTimeout, ignore));
  query.set_probe_millis(0);
  if (gpu != nullptr) RETURN_IF_ERROR(run({}, query, kGpuTimeout, ignore));

  const Chooser::Way way{sync->Find(by), gpu};
  query.mutable_connect();
  RETURN_IF_ERROR(run(way, query, kProbeTimeout, ignore));
  query.set_probe_millis(kProbeTime.count());
  int64_t bytes = 0;
  const Time begin = Clock::now();
  RETURN_IF_ERROR(run(way, query, kProbeTimeout, [&](pb::PieceBatch&&, const Payload& payload) {
    bytes += payload.host_bytes + (payload.ranges.empty() ? 0 : payload.ranges.front().bytes);
    return absl::OkStatus();
  }));
  const double seconds = Seconds(Clock::now() - begin);
  const std::shared_ptr<ReceiverSession> session = chooser.TakeSession(way);
  chooser.KeepSession(way, session);
  const ReceiverSession::State state = session->state();
  return Measurement{static_cast<int64_t>(static_cast<double>(bytes) / seconds), state.via, state.degraded};
}

}  // namespace weightsync::transport
