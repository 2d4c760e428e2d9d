#include "agent/sync/fetch.h"

#include "agent/sync/apply.h"
#include "agent/transport/cargo.h"
#include "common/on_arena.h"
#include "common/status.h"

namespace weightsync {
namespace {

absl::StatusOr<std::vector<Frame>> CheckDelivery(const pb::Delivery& delivery, Peer::Want& want, bool local,
                                                 const std::shared_ptr<const pb::Parcel>& owner,
                                                 const Cargo& cargo) {
  if (!want.target && delivery.has_target()) want.target = delivery.target();
  std::vector<Frame> frames;
  if (!want.target) return frames;
  if (delivery.has_stowed()) {
    const pb::Stowed& stowed = delivery.stowed();
    const absl::StatusOr<ConstView> view = StowedView(stowed, want.piece->box.extent, cargo);
    if (!view.ok()) return view.status();
    const FrameHeader header{{want.piece->id, stowed.base(), stowed.result()},
                             Encoding::kWhole,
                             view->width,
                             view->elements(),
                             view->elements()};
    frames.push_back({header, {}, cargo, {view->data, view->device}});
  }
  for (const std::string_view bytes : SplitFrames(delivery)) {
    const absl::StatusOr<FrameHeader> header =
        CheckFrame(bytes, local ? Checksummed::kNo : Checksummed::kYes);
    if (!header.ok()) return header.status();
    frames.push_back({*header, bytes, owner});
  }
  if (!frames.empty()) RETURN_IF_ERROR(CheckRoute(frames, *want.piece, want.width, want.held, *want.target));
  return frames;
}

}  // namespace

absl::StatusOr<pb::Description> Peer::Describe(const std::string& sync, uint64_t version,
                                               const std::vector<const Piece*>& pieces, bool may_defer,
                                               const Wait& wait) const {
  OnArena<pb::DescribeRequest> owner;
  pb::DescribeRequest& request = *owner;
  request.set_sync(sync);
  request.set_version(version);
  for (const Piece* piece : pieces) piece->Write(*request.add_pieces());
  request.set_may_defer(may_defer);
  absl::StatusOr<pb::Description> description = supplier->Describe(request, wait);
  if (!description.ok()) return description;
  if (description->fingerprints_size() != request.pieces_size()) description->clear_fingerprints();
  if (!may_defer) description->clear_deferred();
  return description;
}

absl::Status Peer::Fetch(const std::string& sync, uint64_t version, std::vector<Want>& wants,
                         const Wait& wait, const RouteHandler& handler, const Extras& extras) const {
  const Berth* berth = extras.berth;
  if (wants.empty()) return absl::OkStatus();
  OnArena<pb::FetchRequest> owner;
  pb::FetchRequest& request = *owner;
  request.set_sync(sync);
  request.set_version(version);
  request.set_local(local);
  Gpu* gpu = berth != nullptr ? berth->gpu : nullptr;
  const bool direct = berth != nullptr && berth->unload;
  request.set_via_host(!direct);
  if (extras.lane) request.set_lane(*extras.lane);
  if (local && direct) request.set_cargo_bytes(gpu->unit_bytes());
  for (const Want& want : wants) {
    pb::Want& message = *request.add_wants();
    want.piece->Write(*message.mutable_piece());
    if (want.held) message.set_held(*want.held);
    if (want.target) message.set_target(*want.target);
  }
  size_t next = 0;
  RETURN_IF_ERROR(supplier->Fetch(request, gpu, wait, [&](pb::Parcel&& received, const Cargo& cargo) {
    const auto parcel = std::make_shared<const pb::Parcel>(std::move(received));
    for (const pb::Delivery& delivery : parcel->deliveries()) {
      if (next == wants.size())
        return Unavailable("the agent at ", address, " sent more than it was asked for.");
      RETURN_IF_ERROR(
          handler(next, CheckDelivery(delivery, wants[next], local, parcel, direct ? cargo : nullptr)));
      ++next;
    }
    if (berth != nullptr && berth->detour.empty()) berth->detour = parcel->detour();
    if (direct && cargo != nullptr) RETURN_IF_ERROR(berth->unload());
    return extras.on_parcel ? extras.on_parcel() : absl::OkStatus();
  }));
  return next == wants.size() ? absl::OkStatus()
                              : Unavailable("the agent at ", address, " sent less than it was asked for.");
}

}  // namespace weightsync
