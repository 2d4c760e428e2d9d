#include "agent/transport/nccl_receiver.h"

#include <algorithm>

#include "agent/delta/frame.h"
#include "agent/device/poll.h"
#include "agent/plan/piece.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync {
namespace {

// Receives one Carry's parcels.
class Unloader {
 public:
  Unloader(NcclLink& link, const pb::FetchRequest& fetch, Duration patience, const Wait& wait)
      : link_(link),
        capacity_(link.pairing()->cargo_bytes()),
        fetch_(fetch),
        patience_(patience),
        wait_(wait) {}

  // Gives the announced parcel its frames, and returns its cargo.
  absl::StatusOr<Cargo> Receive(pb::Announcement& announcement, const Remote::Ready& ready) {
    pb::Parcel& parcel = *announcement.mutable_parcel();
    const absl::StatusOr<std::vector<Stretch>> stretches = StowedStretches(parcel, capacity_);
    const std::vector<std::string*> frames = FramesOf(parcel);
    RETURN_IF_ERROR(Judge(stretches.ok() ? MakeRoom(announcement, frames) : stretches.status()));

    absl::StatusOr<Cargo> stowed = stretches->empty() ? Cargo() : Exchange(*stretches, ready);
    if (!stowed.ok()) return stowed;
    const FrameTrain train(frames);
    for (int64_t offset = 0; offset < train.bytes(); offset += capacity_) {
      const Stretch stretch{offset, std::min(capacity_, train.bytes() - offset)};
      const absl::StatusOr<Cargo> cargo = Exchange({{0, stretch.bytes}}, ready);
      RETURN_IF_ERROR(cargo.ok() ? train.Download(stretch, *cargo, link_.gpu()) : cargo.status());
    }

    RETURN_IF_ERROR(Judge(CheckStowed(parcel, *stowed)));
    for (const pb::Delivery& delivery : parcel.deliveries()) {
      for (const std::string_view frame : SplitFrames(delivery))
        RETURN_IF_ERROR(Judge(CheckFrame(frame).status()));
    }
    answered_ += parcel.deliveries_size();
    return stowed;
  }

 private:
  absl::Status Judge(const absl::Status& status) {
    if (status.ok()) return status;
    link_.Break(
        Unavailable("what NCCL delivered on ", link_.gpu().uuid(), " was damaged: ", status.message()));
    return link_.broken().status();
  }

  static absl::Status MakeRoom(const pb::Announcement& announcement,
                               const std::vector<std::string*>& frames) {
    if (std::ssize(frames) != announcement.frame_bytes_size()) return CheckError("a frame has no size.");
    int64_t room = kMaxMessageBytes;
    for (int i = 0; i < announcement.frame_bytes_size(); ++i) {
      const int64_t bytes = announcement.frame_bytes(i);
      if (bytes < 0 || bytes > room) return CheckError("a parcel is oversized.");
      room -= bytes;
      frames[i]->resize(bytes);
    }
    return absl::OkStatus();
  }

  // Cargoes come free as the engines drain them.
  absl::StatusOr<Cargo> AwaitCargo() {
    absl::StatusOr<Cargo> cargo;
    const absl::StatusOr<bool> taken =
        PollUntil(std::min(wait_.deadline, Clock::now() + patience_), [&]() -> absl::StatusOr<bool> {
          RETURN_IF_ERROR(wait_.interrupt.status());
          cargo = link_.gpu().TakeCargo(Gpu::Use::kReceive);
          return !absl::IsResourceExhausted(cargo.status());
        });
    return taken.ok() ? cargo : taken.status();
  }

  absl::StatusOr<Cargo> Exchange(const std::vector<Stretch>& stretches, const Remote::Ready& ready) {
    absl::StatusOr<Cargo> cargo = AwaitCargo();
    const absl::StatusOr<std::shared_ptr<const void>> turn =
        cargo.ok() ? link_.AwaitTurn(wait_) : cargo.status();
    if (!turn.ok()) return turn.status();
    if (!ready()) {  // The sender may have heard it all the same.
      link_.Break(absl::CancelledError("a transfer on its NCCL link was cut short."));
      return link_.broken().status();
    }
    RETURN_IF_ERROR(link_.Exchange(*cargo, stretches, 2 * patience_, wait_));
    return cargo;
  }

  // A piece's fingerprint does for it what a checksum does for a frame.
  absl::Status CheckStowed(const pb::Parcel& parcel, const Cargo& cargo) const {
    std::vector<Keyed> pieces;
    std::vector<uint64_t> expected;
    for (int i = 0; i < parcel.deliveries_size(); ++i) {
      if (!parcel.deliveries(i).has_stowed()) continue;
      if (fetch_.cargo_bytes() == 0 || answered_ + i >= fetch_.wants_size())
        return CheckError("a piece was not asked for.");
      const pb::Stowed& stowed = parcel.deliveries(i).stowed();
      const Piece piece(fetch_.wants(answered_ + i).piece());
      const absl::StatusOr<ConstView> view = StowedView(stowed, piece.box.extent, cargo);
      if (!view.ok()) return view.status();
      pieces.push_back({*view, piece.box.offset, piece.salt});
      expected.push_back(stowed.result());
    }
    const Kernels& kernels = link_.gpu().kernels();
    const bool sound = kernels.FingerprintAll(pieces) == expected;
    RETURN_IF_ERROR(kernels.status());
    return sound ? absl::OkStatus() : CheckError("a piece does not have its fingerprint.");
  }

  NcclLink& link_;
  const int64_t capacity_;
  const pb::FetchRequest& fetch_;
  const Duration patience_;
  const Wait& wait_;
  int answered_ = 0;
};

}  // namespace

absl::Status ReceiveOver(NcclLink& link, Remote& remote, pb::Ask ask, Duration patience, const Wait& wait,
                         const ParcelHandler& handler) {
  ask.set_link(link.pairing()->link());
  Unloader unloader(link, ask.fetch(), patience, wait);
  return remote.Carry(ask, wait, [&](pb::Announcement&& announcement, const Remote::Ready& ready) {
    if (announcement.unlinked()) link.Break(absl::CancelledError("the sender has closed its NCCL link."));
    RETURN_IF_ERROR(link.broken().status());
    const absl::StatusOr<Cargo> cargo = unloader.Receive(announcement, ready);
    return cargo.ok() ? handler(std::move(*announcement.mutable_parcel()), *cargo) : cargo.status();
  });
}

}  // namespace weightsync
