#include "agent/transport/nccl_sender.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "agent/plan/piece.h"
#include "common/random_id.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

constexpr std::chrono::milliseconds kCallerCheck(100);

// Sends one Carry's batches.
struct BatchSender {
  absl::Status Send(pb::PieceBatch&& batch, const DeviceBuffer& on_device) {
    ASSIGN_OR_RETURN(std::vector<ByteRange> ranges, UsedRanges(batch, capacity));
    pb::Announcement announcement;
    std::vector<std::string*> frames = FramesOf(batch);
    std::vector<std::string> taken(frames.size());
    for (size_t i = 0; i < frames.size(); ++i) {
      announcement.add_frame_bytes(std::ssize(*frames[i]));
      taken[i].swap(*frames[i]);
      frames[i] = &taken[i];
    }
    *announcement.mutable_batch() = std::move(batch);
    if (!caller.announce(announcement)) return ReceiverGone();

    if (!ranges.empty()) RETURN_IF_ERROR(Exchange(ranges, [&] { return BringOver(on_device, ranges); }));
    for (FrameCursor cursor(std::move(frames), capacity); cursor.next_bytes() > 0;) {
      RETURN_IF_ERROR(Exchange({{0, cursor.next_bytes()}}, [&]() -> absl::StatusOr<DeviceBuffer> {
        ASSIGN_OR_RETURN(DeviceBuffer buffer, link.gpu().TakeBuffer(Gpu::Use::kSend));
        RETURN_IF_ERROR(cursor.CopyNext(FrameCursor::Way::kToDevice, buffer, link.gpu()));
        return buffer;
      }));
    }
    return absl::OkStatus();
  }

  // The turn is taken only for a receiver that is ready, so a slow one holds up no other.
  absl::Status Exchange(const std::vector<ByteRange>& ranges,
                        const std::function<absl::StatusOr<DeviceBuffer>()>& load) {
    if (!caller.await_receive()) return ReceiverGone();
    const absl::StatusOr<std::shared_ptr<const void>> turn = link.AwaitTurn(wait);
    const absl::StatusOr<DeviceBuffer> buffer = turn.ok() ? load() : turn.status();
    if (buffer.ok()) return link.Exchange(*buffer, ranges, patience, wait);
    link.Break(turn.ok() ? buffer.status() : absl::CancelledError("a transfer was given up."));
    return buffer.status();
  }

  // A trainer rank may be on another GPU than the link.
  absl::StatusOr<DeviceBuffer> BringOver(const DeviceBuffer& on_device,
                                         const std::vector<ByteRange>& ranges) const {
    Gpu& gpu = link.gpu();
    if (&on_device->device() == &gpu.device()) return on_device;
    ASSIGN_OR_RETURN(DeviceBuffer buffer, gpu.TakeBuffer(Gpu::Use::kSend));
    on_device->ShareWith(gpu.device());
    const ByteRange used{0, ranges.back().offset + ranges.back().bytes};
    gpu.kernels().Copy(BytesIn(buffer, used), BytesIn(on_device, used).AsConst());
    RETURN_IF_ERROR(gpu.kernels().status());
    return buffer;
  }

  NcclLink& link;
  const Caller& caller;
  const Duration patience;
  const Wait& wait;
  const int64_t capacity = link.pairing()->buffer_bytes();
};

}  // namespace

absl::StatusOr<std::shared_ptr<NcclLink>> NcclSender::Open(const pb::PairRequest& request) {
  if (request.buffer_bytes() < kBlockBytes) return Unavailable("the request is malformed.");
  if (!allowed_()) return UntrustedFabric();
  absl::MutexLock lock(&mutex_);  // So that each new link sees the last one in its GPU's count.
  std::vector<std::shared_ptr<GpuContext>> gpus = gpus_.All();
  std::ranges::stable_sort(gpus, {}, [](const auto& context) { return context->gpu()->links(); });
  absl::StatusOr<std::shared_ptr<NcclLink>> link = Unavailable("no rank of this sync there is on a GPU.");
  for (const std::shared_ptr<GpuContext>& context : gpus) {
    const bool shared = context->gpu()->uuid() == request.uuid() && NcclHost() == request.host();
    link = shared ? Unavailable("both ends would be on ", request.uuid(), ", which NCCL does not allow.")
                  : context->OpenSender();
    if (link.ok()) break;
  }
  return link;
}

std::shared_ptr<NcclLink> NcclSender::Find(uint64_t number) {
  absl::MutexLock lock(&mutex_);
  const auto found = links_.find(number);
  return found == links_.end() ? nullptr : found->second;
}

absl::Status NcclSender::Pair(const pb::PairRequest& request, const Caller& caller, Duration patience,
                              const Wait& wait) {
  pb::Pairing pairing;
  const absl::StatusOr<std::shared_ptr<NcclLink>> opened = Open(request);
  if (!opened.ok()) {
    pairing.mutable_refusal()->set_code(
        absl::IsPermissionDenied(opened.status()) ? pb::Reason::NOTE : pb::Reason::HOST_TRANSPORT);
    pairing.mutable_refusal()->set_detail(std::string(opened.status().message()));
    caller.answer(pairing);
    return absl::OkStatus();
  }
  NcclLink& link = **opened;
  pairing.set_link(RandomId());
  const absl::Cleanup close = [&] {
    link.Break(ReceiverGone());
    absl::MutexLock lock(&mutex_);
    links_.erase(pairing.link());
  };
  ASSIGN_OR_RETURN(std::string id, link.AwaitId(patience, wait));
  pairing.set_nccl_id(std::move(id));
  pairing.set_buffer_bytes(std::min(request.buffer_bytes(), link.gpu().unit_bytes()));
  link.SetPairing(pairing);
  {
    absl::MutexLock lock(&mutex_);
    links_[pairing.link()] = *opened;
  }
  // The receiver has the deadline for joining, and ends this call when that passes.
  bool there = caller.answer(pairing);
  while (there && wait.interrupt.status().ok() && link.broken().Sleep(kCallerCheck)) there = caller.there();
  absl::Status cause = link.broken().status();
  return absl::IsCancelled(cause) ? absl::OkStatus() : cause;
}

absl::Status NcclSender::Carry(pb::Ask ask, const Caller& caller, Peer& node,
                               const std::function<void(const pb::PieceBatch&)>& meter, Duration patience,
                               const Wait& wait) {
  const auto unlinked = [&] {
    pb::Announcement announcement;
    announcement.mutable_unlinked();
    caller.announce(announcement);
    return absl::CancelledError("its NCCL link has ended.");
  };
  const std::shared_ptr<NcclLink> link = Find(ask.link());
  if (link == nullptr || !link->AwaitJoined(2 * patience, wait).ok()) return unlinked();
  BatchSender sender{*link, caller, patience, wait};
  const BatchHandler handler = [&](pb::PieceBatch&& batch, const DeviceBuffer& buffer) {
    if (!allowed_()) link->Break(absl::CancelledError("the spec no longer names NCCL."));
    if (!link->broken().status().ok()) return unlinked();
    if (IsIdle(batch)) return caller.announce({}) ? absl::OkStatus() : ReceiverGone();
    batch.set_nccl(true);
    meter(batch);
    return sender.Send(std::move(batch), buffer);
  };
  pb::PieceQuery& query = *ask.mutable_query();
  if (query.has_get())
    query.mutable_get()->set_buffer_bytes(std::min(query.get().buffer_bytes(), sender.capacity));
  return node.Read(query, &link->gpu(), wait, handler);
}

}  // namespace weightsync::transport
