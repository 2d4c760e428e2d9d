#include "agent/transport/download.h"

#include "agent/delta/frame.h"
#include "agent/transport/device_buffer.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

// Each of a group's streams may always have one batch in flight, and more only while the group has fewer than
// this.
constexpr int kGroupWindow = 8;
// What a group may hold outside the ledger, in batches of at least kSmallBatchBytes.
constexpr int kMostOnHeap = 2;
constexpr int64_t kSmallBatchBytes = 256 << 10;
// Buffers come free as a rank finishes with them, and nothing announces that.
constexpr std::chrono::milliseconds kBufferCheck(1);

}  // namespace

Download::Download(std::shared_ptr<ReceiverSession> session, const pb::PieceQuery& query, Time deadline,
                   std::shared_ptr<StreamGroup> group)
    : session_(std::move(session)), query_(query), deadline_(deadline), group_(std::move(group)) {
  session_->Ask(query, deadline, group_);
}

Download::~Download() {
  for (const Announced& announced : announced_) Forget(announced);
  if (!reusable_) session_->Close({pb::Ending::REFUSED, absl::CancelledError("its query was given up.")});
}

void Download::Forget(const Announced& announced) const {
  if (announced.payload.empty()) return;
  --group_->in_flight;
  group_->on_heap -= announced.on_heap ? 1 : 0;
  group_->Wake();
}

Outcome Download::Break(const absl::Status& cause) const {
  session_->Fail(cause);
  return {pb::Ending::LINK_FAILED, cause};
}

std::optional<Outcome> Download::Poll(const BatchHandler& handler) {
  const ReceiverSession::State state = session_->state();
  if (Clock::now() >= deadline_) return Outcome{pb::Ending::ANSWERED, Timeout("")};
  group_->Wake(deadline_);
  if (const absl::Status posted = PostAll(state.link); !posted.ok()) return Break(posted);
  if (!announced_.empty() && announced_.front().arrived != nullptr && *announced_.front().arrived)
    return HandOver(state, handler);
  if (state.failure) return state.failure;
  if (const absl::Status hung = CheckPatience(state); !hung.ok()) return Break(hung);
  if (!session_->TakeHeartbeat()) return std::nullopt;
  const absl::Status handled = handler({}, {});
  return handled.ok() ? std::nullopt : std::optional(Outcome{pb::Ending::ANSWERED, handled});
}

absl::Status Download::PostAll(const std::shared_ptr<Link>& link) {
  while (true) {
    if (!announced_.empty() && announced_.back().arrived == nullptr) {
      ASSIGN_OR_RETURN(const bool posted, Post(announced_.back(), link));
      if (!posted) return absl::OkStatus();
    }
    if (std::ssize(announced_) >= capabilities_.window) return absl::OkStatus();
    std::shared_ptr<pb::ToReceiver> next = session_->Next();
    if (!next) return absl::OkStatus();
    announced_.push_back({std::move(next)});
  }
}

absl::StatusOr<bool> Download::Post(Announced& next, const std::shared_ptr<Link>& link) {
  const pb::PieceBatch& batch = next.message->batch();
  const bool on_device = std::ranges::any_of(batch.deliveries(), &pb::Delivery::has_on_device);
  if (next.message->host_bytes() == 0 && !on_device) {
    // A query's end shows that its link works, so that `connect` can wait for one.
    if (session_->capabilities() && link == nullptr && next.message->has_ending() &&
        OutcomeOf(next.message->ending()).status.ok())
      return false;
    next.arrived = std::make_shared<std::atomic<bool>>(true);
    return true;
  }
  if (!session_->capabilities() || next.message->host_bytes() > kMaxMessageBytes)
    return Unavailable("it announced a malformed batch.");
  if (link == nullptr || (posted_ > 0 && group_->in_flight >= kGroupWindow)) return false;

  Payload payload{.host_bytes = next.message->host_bytes()};
  gpu_ = link->gpu();
  if (on_device) {
    if (gpu_ == nullptr) return Unavailable("it announced pieces on a GPU, which its link cannot move.");
    ASSIGN_OR_RETURN(payload.ranges, UsedRanges(batch, gpu_->unit_bytes()));
    ASSIGN_OR_RETURN(payload.device, TakeDeviceBuffer(*gpu_));
    if (payload.device == nullptr) return false;
  }
  if (payload.host_bytes > 0) {
    ASSIGN_OR_RETURN(payload.host, TakeHostBuffer(payload.host_bytes, next.on_heap));
    if (payload.host == nullptr) return false;
  }
  taken_bytes_ += payload.host_bytes;
  if (posted_++ == 0) progressed_ = Clock::now();
  ++group_->in_flight;
  group_->on_heap += next.on_heap ? 1 : 0;
  next.payload = payload;
  next.arrived = std::make_shared<std::atomic<bool>>(false);
  link->Move(std::move(payload), [arrived = next.arrived, group = group_] {
    *arrived = true;
    group->Wake();
  });
  return true;
}

absl::StatusOr<Bytes> Download::TakeHostBuffer(int64_t bytes, bool& on_heap) const {
  BufferPool& pool = session_->sync().incoming;
  if (capabilities_.needs_pool) return group_->in_flight == 0 ? pool.Take(bytes) : pool.TakeSpare(bytes);
  if (bytes < kSmallBatchBytes) return HeapBuffer(bytes);
  // No rank reads what a Watch brings where it lands, and a short answer would not repay a buffer's making.
  const bool worth_it =
      !query_.has_watch() && (taken_bytes_ >= kLeastPooledBytes || pool.EvictableBytes(Need::kCache) > 0);
  if (Bytes spare = worth_it ? pool.TakeSpare(bytes) : nullptr) return spare;
  on_heap = group_->on_heap < std::max(kMostOnHeap, query_.has_watch() ? capabilities_.window : 0);
  return on_heap ? HeapBuffer(bytes) : nullptr;
}

absl::StatusOr<DeviceBuffer> Download::TakeDeviceBuffer(Gpu& gpu) {
  absl::StatusOr<DeviceBuffer> buffer = gpu.TakeBuffer(Gpu::Use::kReceive);
  const Time now = Clock::now();
  const bool exhausted = absl::IsResourceExhausted(buffer.status());
  starved_ = exhausted && group_->in_flight == 0 ? std::optional(starved_.value_or(now)) : std::nullopt;
  if (!exhausted || now > starved_.value_or(now) + session_->sync().patience()) return buffer;
  group_->Wake(now + kBufferCheck);
  return DeviceBuffer();
}

std::optional<Outcome> Download::HandOver(const ReceiverSession::State& state, const BatchHandler& handler) {
  Announced first = std::move(announced_.front());
  announced_.pop_front();
  Forget(first);
  posted_ -= first.payload.empty() ? 0 : 1;
  group_->Wake();
  if (first.message->has_ending()) {
    reusable_ = announced_.empty();
    return OutcomeOf(first.message->ending());
  }
  // The next are on their way while the reader works on this one.
  if (const absl::Status posted = PostAll(state.link); !posted.ok()) return Break(posted);
  pb::PieceBatch& batch = *first.message->mutable_batch();
  if (capabilities_.on_gpu && !first.payload.empty() && !query_.has_probe_millis()) {
    if (const absl::Status sound = CheckOnGpu(batch, first.payload); !sound.ok())
      return Break(Unavailable("what ", NameOf(capabilities_.transport), " delivered on ", gpu_->uuid(),
                               " was damaged: ", sound.message()));
  }
  batch.set_transport(capabilities_.transport);
  const absl::Status handled = handler(std::move(batch), first.payload);
  progressed_ = Clock::now();
  return handled.ok() ? std::nullopt : std::optional(Outcome{pb::Ending::ANSWERED, handled});
}

absl::Status Download::CheckOnGpu(const pb::PieceBatch& batch, const Payload& payload) {
  std::vector<kernels::Keyed> pieces;
  std::vector<uint64_t> expected;
  for (const pb::Delivery& delivery : batch.deliveries()) {
    for (const std::string_view frame : FramesOf(delivery, payload))
      RETURN_IF_ERROR(delta::CheckFrame(frame).status());
    if (!delivery.has_on_device()) continue;
    if (!asked_) {
      ASSIGN_OR_RETURN(asked_, QueriedPieces::Unpack(query_));
    }
    if (query_.get().buffer_bytes() == 0 || delivery.piece() >= asked_->size())
      return CheckError("a piece was not asked for.");
    const Piece piece = (*asked_)[delivery.piece()];
    ASSIGN_OR_RETURN(const ConstView view,
                     DevicePieceView(delivery.on_device(), piece.box.extent, payload.device));
    pieces.push_back({view, piece.box.offset, piece.salt});
    expected.push_back(delivery.on_device().result());
  }
  const bool sound = gpu_->kernels().FingerprintAll(pieces) == expected;
  RETURN_IF_ERROR(gpu_->kernels().status());
  return sound ? absl::OkStatus() : CheckError("a piece does not have its fingerprint.");
}

// What has nothing to fall back to gets the whole timeout.
absl::Status Download::CheckPatience(const ReceiverSession::State& state) const {
  const std::optional<Time> since = state.link == nullptr ? state.heard
                                    : posted_ > 0         ? std::optional(progressed_)
                                                          : std::nullopt;
  if ((capabilities_.transport == pb::HOST && !capabilities_.reroutes) || !since) return absl::OkStatus();
  const Duration limit = 2 * session_->sync().patience();
  group_->Wake(*since + limit);
  if (Clock::now() < *since + limit) return absl::OkStatus();
  return Timeout(NameOf(capabilities_.transport),
                 state.link == nullptr ? " did not connect" : " did not finish a transfer", " within ",
                 ToString(std::chrono::round<std::chrono::milliseconds>(limit)), ".");
}

}  // namespace weightsync::transport
