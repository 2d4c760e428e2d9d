#include "agent/transport/chooser.h"

#include "agent/plan/piece.h"
#include "agent/transport/nccl_receiver.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

// A link may end through nobody's fault, as when another call gives a transfer on it up.
constexpr int kMostLinksPerFetch = 3;

class Chooser final : public Peer {
 public:
  Chooser(const ChooserContext& context, std::string address, std::shared_ptr<Remote> remote)
      : context_(context), address_(std::move(address)), remote_(std::move(remote)) {}

  absl::Status Read(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                    const BatchHandler& handler) override {
    return query.has_get()     ? Get(query, gpu, wait, handler)
           : query.has_watch() ? Watch(query, wait, handler)
                               : remote_->Read(query, nullptr, wait, handler);
  }

 private:
  absl::Status Get(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait, const BatchHandler& handler) {
    const std::shared_ptr<const Spec> spec = context_.spec();
    const bool strict = spec->transport == Spec::Transport::kNccl;
    if (!strict && (gpu == nullptr || spec->transport == Spec::Transport::kHost))
      return remote_->Read(query, nullptr, wait, handler);

    pb::PieceQuery rest = query;
    pb::PieceQuery::Get& get = *rest.mutable_get();
    get.set_buffer_bytes(gpu != nullptr && !get.via_host() ? gpu->unit_bytes() : 0);
    absl::Status handled;
    const BatchHandler note_answered = [&](pb::PieceBatch&& batch, const DeviceBuffer& buffer) {
      for (const pb::Delivery& delivery : batch.deliveries()) get.add_answered(delivery.piece());
      return handled = handler(std::move(batch), buffer);
    };
    absl::Status cause = strict || context_.allows_nccl() ? absl::CancelledError() : UntrustedFabric();
    for (int links = 0; links < kMostLinksPerFetch && absl::IsCancelled(cause); ++links) {
      cause = OverNccl(rest, gpu, *spec, /*insist=*/strict, wait, note_answered);
      RETURN_IF_ERROR(handled);
      RETURN_IF_ERROR(wait.interrupt.status());
      if (cause.ok() || get.answered_size() == get.known_size()) return absl::OkStatus();
    }
    if (strict) {
      return Unavailable("spec.transfer.transport is NCCL, and that failed with the agent at ", address_,
                         ": ", cause.message());
    }
    get.clear_buffer_bytes();
    return remote_->Read(rest, nullptr, wait, [&](pb::PieceBatch&& batch, const DeviceBuffer& buffer) {
      Note(cause);
      batch.mutable_fallback()->set_code(absl::IsPermissionDenied(cause) ? pb::Reason::NOTE
                                                                         : pb::Reason::HOST_TRANSPORT);
      batch.mutable_fallback()->set_detail(
          absl::StrCat("The host transport was used in place of NCCL: ", cause.message()));
      return handler(std::move(batch), buffer);
    });
  }

  // Deltas are small and begin and end in host memory, so NCCL would only take the engine's GPU for them.
  // A watch ends when it should change its transport, and its caller begins another.
  absl::Status Watch(const pb::PieceQuery& query, const Wait& given, const BatchHandler& handler) {
    const std::shared_ptr<Interrupt> rerouting = context_.rerouting();
    Interrupt ending;
    const auto end = [&ending](const absl::Status& cause) { ending.Raise(cause); };
    const Interrupt::Watch stopped(given.interrupt, end);
    const Interrupt::Watch rerouted(*rerouting, end);
    const Wait wait{given.deadline, ending};
    const bool nccl = WatchesOverNccl();
    const BatchHandler watched = [&](pb::PieceBatch&& batch, const DeviceBuffer& buffer) {
      const bool closed = batch.closed();
      RETURN_IF_ERROR(handler(std::move(batch), buffer));
      return closed && WatchesOverNccl() != nccl ? absl::CancelledError("its transport changes.")
                                                 : absl::OkStatus();
    };
    if (!nccl) return remote_->Read(query, nullptr, wait, watched);
    absl::Status cause = OverNccl(query, nullptr, *context_.spec(), /*insist=*/false, wait, watched);
    if (!absl::IsCancelled(cause) && wait.interrupt.status().ok()) Note(cause);
    return cause;
  }

  void Note(const absl::Status& cause) const {
    context_.note(address_, absl::IsPermissionDenied(cause) ? absl::OkStatus() : cause);
  }

  // Without a GPU any will do, and a node's sources are spread over them.
  std::shared_ptr<GpuContext> GpuFor(Gpu* gpu) const {
    std::vector<std::shared_ptr<GpuContext>> gpus = context_.gpus.All();
    if (gpu != nullptr) std::erase_if(gpus, [&](const auto& own) { return own->gpu().get() != gpu; });
    return gpus.empty() ? nullptr : gpus[plan::HashText(address_) % gpus.size()];
  }

  bool WatchesOverNccl() const {
    const std::shared_ptr<const Spec> spec = context_.spec();
    if (spec->transport != Spec::Transport::kAuto) return spec->transport == Spec::Transport::kNccl;
    if (!context_.allows_nccl()) return false;
    const std::shared_ptr<GpuContext> own = spec->mode == Spec::Mode::kFull ? GpuFor(nullptr) : nullptr;
    return own != nullptr && own->Paused(address_).ok();
  }

  absl::Status OverNccl(const pb::PieceQuery& query, Gpu* gpu, const Spec& spec, bool insist,
                        const Wait& wait, const BatchHandler& handler) {
    std::shared_ptr<GpuContext> own = GpuFor(gpu);
    if (own == nullptr)
      return Unavailable("no rank of this sync on this node is on a GPU that the agent can use.");
    if (!insist) RETURN_IF_ERROR(own->Paused(address_));
    ASSIGN_OR_RETURN(const std::shared_ptr<NcclLink> opened, own->LinkFrom(address_, remote_, context_.sync));
    NcclLink& link = *opened;
    // A watch must not keep the GPU open after its ranks have left.
    const std::weak_ptr<GpuContext> left = std::exchange(own, nullptr);

    const Duration patience = NcclPatience(spec.timeout);
    // Joining takes seconds, and a relay that has answered must not seem silent for them.
    absl::Status status = link.AwaitJoined(
        2 * patience, wait, [&] { return link.pairing() ? handler({}, nullptr) : absl::OkStatus(); });
    bool first = true;
    const BatchHandler note_success = [&](pb::PieceBatch&& batch, const DeviceBuffer& buffer) {
      const bool proves = !IsIdle(batch) && std::exchange(first, false);
      if (const std::shared_ptr<GpuContext> held = proves ? left.lock() : nullptr) {
        held->NoteSuccess(address_);
        context_.note(address_, absl::OkStatus());
      }
      return handler(std::move(batch), buffer);
    };
    if (status.ok()) status = ReceiveOver(link, *remote_, query, patience, wait, note_success);
    absl::Status cause = link.broken().status();
    if (status.ok() || cause.ok()) return status;
    if (own = left.lock(); own != nullptr && !absl::IsCancelled(cause))
      own->NoteFailure(address_, link, patience);
    return cause;
  }

  const ChooserContext& context_;
  const std::string address_;
  const std::shared_ptr<Remote> remote_;
};

}  // namespace

std::shared_ptr<Peer> CreateChooser(const ChooserContext& context, const std::string& address,
                                    std::shared_ptr<Remote> remote) {
  return std::make_shared<Chooser>(context, address, std::move(remote));
}

}  // namespace weightsync::transport
