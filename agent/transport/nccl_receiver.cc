#include "agent/transport/nccl_receiver.h"

#include <algorithm>

#include "agent/delta/frame.h"
#include "agent/device/device.h"
#include "agent/transport/batches.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

// Receives one Carry's batches.
struct BatchReceiver {
  // Gives the announced batch its frames, and returns its buffer.
  absl::StatusOr<DeviceBuffer> Receive(pb::Announcement& announcement, const Remote::Ready& ready) {
    pb::PieceBatch& batch = *announcement.mutable_batch();
    const absl::StatusOr<std::vector<ByteRange>> ranges = UsedRanges(batch, capacity);
    const std::vector<std::string*> frames = FramesOf(batch);
    RETURN_IF_ERROR(BreakIfDamaged(ranges.ok() ? MakeRoom(announcement, frames) : ranges.status()));

    ASSIGN_OR_RETURN(DeviceBuffer on_device, ranges->empty() ? DeviceBuffer() : Exchange(*ranges, ready));
    for (FrameCursor cursor(frames, capacity); cursor.next_bytes() > 0;) {
      ASSIGN_OR_RETURN(const DeviceBuffer buffer, Exchange({{0, cursor.next_bytes()}}, ready));
      RETURN_IF_ERROR(cursor.CopyNext(FrameCursor::Way::kToHost, buffer, link.gpu()));
    }

    RETURN_IF_ERROR(BreakIfDamaged(CheckOnDevice(batch, on_device)));
    for (const pb::Delivery& delivery : batch.deliveries()) {
      for (const std::string_view frame : SplitFrames(delivery))
        RETURN_IF_ERROR(BreakIfDamaged(delta::CheckFrame(frame).status()));
    }
    return on_device;
  }

  // Breaks the link if `status` says that what came over it is damaged.
  absl::Status BreakIfDamaged(const absl::Status& status) {
    if (status.ok()) return status;
    link.Break(Unavailable("what NCCL delivered on ", link.gpu().uuid(), " was damaged: ", status.message()));
    return link.broken().status();
  }

  static absl::Status MakeRoom(const pb::Announcement& announcement,
                               const std::vector<std::string*>& frames) {
    if (std::ssize(frames) != announcement.frame_bytes_size()) return CheckError("a frame has no size.");
    int64_t room = kMaxMessageBytes;
    for (int i = 0; i < announcement.frame_bytes_size(); ++i) {
      const int64_t bytes = announcement.frame_bytes(i);
      if (bytes < 0 || bytes > room) return CheckError("a batch is oversized.");
      room -= bytes;
      frames[i]->resize(bytes);
    }
    return absl::OkStatus();
  }

  // Buffers come free as the engines drain them.
  absl::StatusOr<DeviceBuffer> AwaitBuffer() {
    absl::StatusOr<DeviceBuffer> buffer;
    const absl::StatusOr<bool> taken =
        device::PollUntil(std::min(wait.deadline, Clock::now() + patience), [&]() -> absl::StatusOr<bool> {
          RETURN_IF_ERROR(wait.interrupt.status());
          buffer = link.gpu().TakeBuffer(Gpu::Use::kReceive);
          return !absl::IsResourceExhausted(buffer.status());
        });
    return taken.ok() ? buffer : taken.status();
  }

  absl::StatusOr<DeviceBuffer> Exchange(const std::vector<ByteRange>& ranges, const Remote::Ready& ready) {
    ASSIGN_OR_RETURN(DeviceBuffer buffer, AwaitBuffer());
    ASSIGN_OR_RETURN(const std::shared_ptr<const void> turn, link.AwaitTurn(wait));
    if (!ready()) {  // The sender may have heard that we are ready, so the ends could be out of step.
      link.Break(absl::CancelledError("a transfer on its NCCL link was cut short."));
      return link.broken().status();
    }
    RETURN_IF_ERROR(link.Exchange(buffer, ranges, 2 * patience, wait));
    return buffer;
  }

  // A piece's fingerprint does for it what a checksum does for a frame.
  absl::Status CheckOnDevice(const pb::PieceBatch& batch, const DeviceBuffer& buffer) {
    std::vector<kernels::Keyed> pieces;
    std::vector<uint64_t> expected;
    for (const pb::Delivery& delivery : batch.deliveries()) {
      if (!delivery.has_on_device()) continue;
      if (!asked) {
        ASSIGN_OR_RETURN(asked, QueriedPieces::Unpack(query));
      }
      if (query.get().buffer_bytes() == 0 || delivery.piece() >= asked->size())
        return CheckError("a piece was not asked for.");
      const pb::DevicePiece& on_device = delivery.on_device();
      const Piece piece = (*asked)[delivery.piece()];
      ASSIGN_OR_RETURN(const ConstView view, DevicePieceView(on_device, piece.box.extent, buffer));
      pieces.push_back({view, piece.box.offset, piece.salt});
      expected.push_back(on_device.result());
    }
    const kernels::Kernels& kernels = link.gpu().kernels();
    const bool sound = kernels.FingerprintAll(pieces) == expected;
    RETURN_IF_ERROR(kernels.status());
    return sound ? absl::OkStatus() : CheckError("a piece does not have its fingerprint.");
  }

  NcclLink& link;
  const pb::PieceQuery& query;
  const Duration patience;
  const Wait& wait;
  const int64_t capacity = link.pairing()->buffer_bytes();
  std::optional<QueriedPieces> asked;
};

}  // namespace

absl::Status ReceiveOver(NcclLink& link, Remote& remote, const pb::PieceQuery& query, Duration patience,
                         const Wait& wait, const BatchHandler& handler) {
  pb::Ask ask;
  ask.set_link(link.pairing()->link());
  *ask.mutable_query() = query;
  BatchReceiver receiver{link, query, patience, wait};
  return remote.Carry(ask, wait, [&](pb::Announcement&& announcement, const Remote::Ready& ready) {
    if (announcement.has_unlinked()) link.Break(absl::CancelledError("the sender has closed its NCCL link."));
    RETURN_IF_ERROR(link.broken().status());
    const absl::StatusOr<DeviceBuffer> buffer = receiver.Receive(announcement, ready);
    return buffer.ok() ? handler(std::move(*announcement.mutable_batch()), *buffer) : buffer.status();
  });
}

}  // namespace weightsync::transport
