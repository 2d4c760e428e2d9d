#include "agent/sync/relay.h"

#include "agent/sync/parcels.h"
#include "common/status.h"

namespace weightsync {

absl::StatusOr<std::vector<Frame>> Relay::Await(const pb::FetchRequest& request, const pb::Want& want,
                                                const Wait& wait,
                                                const std::function<absl::Status()>& flush) const {
  const uint64_t piece = Piece(want.piece()).id;
  const std::optional<uint64_t> held = want.has_held() ? std::optional(want.held()) : std::nullopt;
  const std::optional<uint64_t> lane = request.has_lane() ? std::optional(request.lane()) : std::nullopt;
  if (auto route = inbox_.frames().Replay(piece, held, want.target())) return *std::move(route);
  const Time start = Clock::now();
  for (Time until = start;; until = Clock::now() + kHeartbeat) {
    Depot::Found found = depot_.Find(request.version(), lane, piece, held, want.target(), until);
    if (found.route) return *std::move(found.route);
    if (const std::optional<Frame> whole = base_.Read(piece, want.target())) return std::vector{*whole};
    if (found.state == Depot::Found::kSettled) return std::vector<Frame>();
    if (found.state == Depot::Found::kUnordered && Clock::now() > start + patience_())
      return Unavailable("its own ranks have not begun to fetch.");
    if (found.state == Depot::Found::kPending && Clock::now() > found.heard + RelayGrace(patience_()))
      return Unavailable("nothing is reaching it.");
    RETURN_IF_ERROR(wait.interrupt.status());
    RETURN_IF_ERROR(flush());
  }
}

absl::Status Relay::Fetch(const pb::FetchRequest& request, Gpu*, const Wait& wait,
                          const ParcelHandler& handler) {
  // Asked as a store, it is the last resort, and its base may be a moment behind.
  if (!request.has_lane()) base_.CatchUp(request.version(), {Clock::now() + patience_() / 2, wait.interrupt});
  pb::Parcel parcel;
  int64_t bytes = 0;
  const auto flush = [&] {
    bytes = 0;
    return handler(std::exchange(parcel, {}), nullptr);
  };
  for (const pb::Want& want : request.wants()) {
    const absl::StatusOr<std::vector<Frame>> route = Await(request, want, wait, flush);
    if (!route.ok()) return route.status();
    pb::Delivery& delivery = *parcel.add_deliveries();
    Deliver(*route, delivery);
    bytes += SizeOf(delivery);
    if (bytes >= kParcelBytes || parcel.deliveries_size() == kParcelPieces) RETURN_IF_ERROR(flush());
  }
  return parcel.deliveries().empty() ? absl::OkStatus() : flush();
}

}  // namespace weightsync
