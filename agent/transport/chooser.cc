#include "agent/transport/chooser.h"

#include "agent/plan/piece.h"
#include "agent/transport/nccl_receiver.h"
#include "common/status.h"

namespace weightsync {
namespace {

// A link may end through nobody's fault, as when another call gives a transfer on it up.
constexpr int kMostLinksPerFetch = 3;

class Chooser final : public Supplier {
 public:
  Chooser(const ChooserContext& context, std::string address, std::shared_ptr<Remote> remote)
      : context_(context), address_(std::move(address)), remote_(std::move(remote)) {}

  absl::StatusOr<pb::Description> Describe(const pb::DescribeRequest& request, const Wait& wait) override {
    return remote_->Describe(request, wait);
  }

  absl::Status Fetch(const pb::FetchRequest& request, Gpu* berth, const Wait& wait,
                     const ParcelHandler& handler) override {
    const std::shared_ptr<const Spec> spec = context_.spec();
    const bool strict = spec->transport == Spec::Transport::kNccl;
    if (!strict && (berth == nullptr || spec->transport == Spec::Transport::kHost))
      return remote_->Fetch(request, nullptr, wait, handler);

    pb::Ask ask;
    pb::FetchRequest& rest = *ask.mutable_fetch() = request;
    rest.set_cargo_bytes(berth != nullptr && !request.via_host() ? berth->unit_bytes() : 0);
    absl::Status handled;
    absl::Status cause =
        strict || context_.allows_nccl() ? absl::CancelledError() : Unavailable(kUntrustedFabric);
    for (int links = 0; links < kMostLinksPerFetch && absl::IsCancelled(cause); ++links) {
      cause =
          OverNccl(ask, berth, *spec, /*insist=*/strict, wait, [&](pb::Parcel&& parcel, const Cargo& cargo) {
            rest.mutable_wants()->DeleteSubrange(0, std::min(parcel.deliveries_size(), rest.wants_size()));
            return handled = handler(std::move(parcel), cargo);
          });
      RETURN_IF_ERROR(handled);
      RETURN_IF_ERROR(wait.interrupt.status());
      if (cause.ok() || rest.wants().empty()) return absl::OkStatus();
    }
    if (strict) {
      return Unavailable("spec.transfer.transport is NCCL, and that failed with the agent at ", address_,
                         ": ", cause.message());
    }
    rest.clear_cargo_bytes();
    return remote_->Fetch(rest, nullptr, wait, [&](pb::Parcel&& parcel, const Cargo& cargo) {
      Note(cause);
      parcel.set_detour(absl::StrCat("The host transport was used in place of NCCL: ", cause.message()));
      return handler(std::move(parcel), cargo);
    });
  }

  // Deltas are small and begin and end in host memory, so NCCL would only take the engine's GPU for them.
  // A feed ends when it should change its transport, and its caller begins another.
  absl::Status Feed(const pb::FeedRequest& request, const Wait& given,
                    const ParcelHandler& handler) override {
    const std::shared_ptr<Interrupt> rerouting = context_.rerouting();
    Interrupt ending;
    const auto end = [&ending](const absl::Status& cause) { ending.Raise(cause); };
    const Interrupt::Watch stopped(given.interrupt, end);
    const Interrupt::Watch rerouted(*rerouting, end);
    const Wait wait{given.deadline, ending};
    const bool nccl = FeedsOverNccl();
    const ParcelHandler watched = [&](pb::Parcel&& parcel, const Cargo& cargo) {
      const bool closed = parcel.closed();
      RETURN_IF_ERROR(handler(std::move(parcel), cargo));
      return closed && FeedsOverNccl() != nccl ? absl::CancelledError("its transport changes.")
                                               : absl::OkStatus();
    };
    if (!nccl) return remote_->Feed(request, wait, watched);
    pb::Ask ask;
    *ask.mutable_feed() = request;
    absl::Status cause = OverNccl(ask, nullptr, *context_.spec(), /*insist=*/false, wait, watched);
    if (!absl::IsCancelled(cause) && wait.interrupt.status().ok()) Note(cause);
    return cause;
  }

 private:
  void Note(const absl::Status& cause) const {
    context_.note(address_, IsUntrustedFabric(std::string(cause.message())) ? absl::OkStatus() : cause);
  }

  // Without a berth any will do, and a node's sources are spread over them.
  std::shared_ptr<Seat> SeatFor(Gpu* berth) const {
    std::vector<std::shared_ptr<Seat>> seats = context_.seats.All();
    if (berth != nullptr) std::erase_if(seats, [&](const auto& seat) { return seat->gpu().get() != berth; });
    return seats.empty() ? nullptr : seats[HashText(address_) % seats.size()];
  }

  bool FeedsOverNccl() const {
    const std::shared_ptr<const Spec> spec = context_.spec();
    if (spec->transport != Spec::Transport::kAuto) return spec->transport == Spec::Transport::kNccl;
    if (!context_.allows_nccl()) return false;
    const std::shared_ptr<Seat> seat = spec->mode == Spec::Mode::kFull ? SeatFor(nullptr) : nullptr;
    return seat != nullptr && seat->Shunned(address_).ok();
  }

  absl::Status OverNccl(pb::Ask ask, Gpu* berth, const Spec& spec, bool insist, const Wait& wait,
                        const ParcelHandler& handler) {
    std::shared_ptr<Seat> seat = SeatFor(berth);
    if (seat == nullptr)
      return Unavailable("no rank of this sync on this node is on a GPU that the agent can use.");
    if (!insist) RETURN_IF_ERROR(seat->Shunned(address_));
    const absl::StatusOr<std::shared_ptr<NcclLink>> opened = seat->LinkFrom(address_, remote_, context_.sync);
    if (!opened.ok()) return opened.status();
    NcclLink& link = **opened;
    // A feed must not keep the GPU open after its ranks have left.
    const std::weak_ptr<Seat> left = std::exchange(seat, nullptr);

    const Duration patience = NcclPatience(spec.timeout);
    // Joining takes seconds, and a relay that has answered must not seem silent for them.
    absl::Status status = link.AwaitJoined(
        2 * patience, wait, [&] { return link.pairing() ? handler({}, nullptr) : absl::OkStatus(); });
    ask.set_sync(context_.sync);
    bool first = true;
    if (status.ok()) {
      status = ReceiveOver(link, *remote_, std::move(ask), patience, wait,
                           [&](pb::Parcel&& parcel, const Cargo& cargo) {
                             const bool proves = !IsIdle(parcel) && std::exchange(first, false);
                             if (const std::shared_ptr<Seat> held = proves ? left.lock() : nullptr) {
                               held->Forgive(address_);
                               context_.note(address_, absl::OkStatus());
                             }
                             return handler(std::move(parcel), cargo);
                           });
    }
    absl::Status cause = link.broken().status();
    if (status.ok() || cause.ok()) return status;
    if (seat = left.lock(); seat != nullptr && !absl::IsCancelled(cause))
      seat->Blame(address_, link, patience);
    return cause;
  }

  const ChooserContext& context_;
  const std::string address_;
  const std::shared_ptr<Remote> remote_;
};

}  // namespace

std::shared_ptr<Supplier> CreateChooser(const ChooserContext& context, const std::string& address,
                                        std::shared_ptr<Remote> remote) {
  return std::make_shared<Chooser>(context, address, std::move(remote));
}

}  // namespace weightsync
