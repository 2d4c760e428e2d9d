#include "agent/transport/nccl_sender.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "agent/plan/piece.h"
#include "common/random_id.h"
#include "common/status.h"

namespace weightsync {
namespace {

constexpr std::chrono::milliseconds kCallerCheck(100);

// Sends one Carry's parcels.
class Loader {
 public:
  Loader(NcclLink& link, const Caller& caller, Duration patience, const Wait& wait)
      : link_(link),
        capacity_(link.pairing()->cargo_bytes()),
        caller_(caller),
        patience_(patience),
        wait_(wait) {}

  int64_t capacity() const { return capacity_; }

  absl::Status Send(pb::Parcel&& parcel, const Cargo& stowed) {
    absl::StatusOr<std::vector<Stretch>> stretches = StowedStretches(parcel, capacity_);
    if (!stretches.ok()) return stretches.status();
    pb::Announcement announcement;
    std::vector<std::string*> frames = FramesOf(parcel);
    std::vector<std::string> taken(frames.size());
    for (size_t i = 0; i < frames.size(); ++i) {
      announcement.add_frame_bytes(std::ssize(*frames[i]));
      taken[i].swap(*frames[i]);
      frames[i] = &taken[i];
    }
    *announcement.mutable_parcel() = std::move(parcel);
    if (!caller_.announce(announcement)) return ReceiverGone();

    if (!stretches->empty())
      RETURN_IF_ERROR(Exchange(*stretches, [&] { return BringOver(stowed, *stretches); }));
    const FrameTrain train(std::move(frames));
    for (int64_t offset = 0; offset < train.bytes(); offset += capacity_) {
      const Stretch stretch{offset, std::min(capacity_, train.bytes() - offset)};
      RETURN_IF_ERROR(Exchange({{0, stretch.bytes}}, [&]() -> absl::StatusOr<Cargo> {
        absl::StatusOr<Cargo> cargo = link_.gpu().TakeCargo(Gpu::Use::kSend);
        if (cargo.ok()) RETURN_IF_ERROR(train.Upload(stretch, *cargo, link_.gpu()));
        return cargo;
      }));
    }
    return absl::OkStatus();
  }

 private:
  // The turn is taken only for a receiver that is ready, so a slow one holds up no other.
  absl::Status Exchange(const std::vector<Stretch>& stretches,
                        const std::function<absl::StatusOr<Cargo>()>& load) {
    if (!caller_.await_receive()) return ReceiverGone();
    const absl::StatusOr<std::shared_ptr<const void>> turn = link_.AwaitTurn(wait_);
    const absl::StatusOr<Cargo> cargo = turn.ok() ? load() : turn.status();
    if (cargo.ok()) return link_.Exchange(*cargo, stretches, patience_, wait_);
    link_.Break(turn.ok() ? cargo.status() : absl::CancelledError("a transfer was given up."));
    return cargo.status();
  }

  // A trainer rank may be on another GPU than the link.
  absl::StatusOr<Cargo> BringOver(const Cargo& stowed, const std::vector<Stretch>& stretches) const {
    Gpu& gpu = link_.gpu();
    if (&stowed->device() == &gpu.device()) return stowed;
    absl::StatusOr<Cargo> cargo = gpu.TakeCargo(Gpu::Use::kSend);
    if (!cargo.ok()) return cargo;
    stowed->ShareWith(gpu.device());
    const Stretch used{0, stretches.back().offset + stretches.back().bytes};
    gpu.kernels().Copy(BytesIn(*cargo, used), BytesIn(stowed, used).AsConst());
    RETURN_IF_ERROR(gpu.kernels().status());
    return cargo;
  }

  NcclLink& link_;
  const int64_t capacity_;
  const Caller& caller_;
  const Duration patience_;
  const Wait& wait_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<NcclLink>> NcclSender::Open(const pb::PairRequest& request) {
  if (request.cargo_bytes() < kBlockBytes) return Unavailable("the request is malformed.");
  if (!allowed_()) return Unavailable(kUntrustedFabric);
  absl::MutexLock lock(&mutex_);  // So that each sees the last one counted.
  std::vector<std::shared_ptr<Seat>> seats = seats_.All();
  std::stable_sort(seats.begin(), seats.end(),
                   [](const auto& a, const auto& b) { return a->gpu()->links() < b->gpu()->links(); });
  absl::StatusOr<std::shared_ptr<NcclLink>> link = Unavailable("no rank of this sync there is on a GPU.");
  for (const std::shared_ptr<Seat>& seat : seats) {
    const bool shared = seat->gpu()->uuid() == request.uuid() && NcclHost() == request.host();
    link = shared ? Unavailable("both ends would be on ", request.uuid(), ", which NCCL does not allow.")
                  : seat->OpenSender();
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
    pairing.set_refusal(std::string(opened.status().message()));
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
  absl::StatusOr<std::string> id = link.AwaitId(patience, wait);
  if (!id.ok()) return id.status();
  pairing.set_nccl_id(*std::move(id));
  pairing.set_cargo_bytes(std::min(request.cargo_bytes(), link.gpu().unit_bytes()));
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

absl::Status NcclSender::Carry(pb::Ask ask, const Caller& caller, Supplier& origin,
                               const std::function<void(const pb::Parcel&)>& meter, Duration patience,
                               const Wait& wait) {
  const auto unlinked = [&] {
    pb::Announcement announcement;
    announcement.set_unlinked(true);
    caller.announce(announcement);
    return absl::CancelledError("its NCCL link has ended.");
  };
  const std::shared_ptr<NcclLink> link = Find(ask.link());
  if (link == nullptr || !link->AwaitJoined(2 * patience, wait).ok()) return unlinked();
  Loader loader(*link, caller, patience, wait);
  const ParcelHandler handler = [&](pb::Parcel&& parcel, const Cargo& cargo) {
    if (!allowed_()) link->Break(absl::CancelledError("the spec no longer names NCCL."));
    if (!link->broken().status().ok()) return unlinked();
    if (IsIdle(parcel)) return caller.announce({}) ? absl::OkStatus() : ReceiverGone();
    parcel.set_nccl(true);
    meter(parcel);
    return loader.Send(std::move(parcel), cargo);
  };
  if (ask.has_feed()) return origin.Feed(ask.feed(), wait, handler);
  pb::FetchRequest& fetch = *ask.mutable_fetch();
  fetch.set_cargo_bytes(std::min(fetch.cargo_bytes(), loader.capacity()));
  return origin.Fetch(fetch, &link->gpu(), wait, handler);
}

}  // namespace weightsync
