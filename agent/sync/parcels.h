// What the origin and a relay have in common as senders.
#pragma once

#include <functional>
#include <vector>

#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"
#include "agent/store/journal.h"
#include "agent/transport/transport.h"

namespace weightsync {

// Larger parcels fall out of cache on their way to the socket, and smaller ones cost more calls.
inline constexpr int64_t kParcelBytes = 2 << 20;
inline constexpr int kParcelPieces = 256;

int64_t SizeOf(const pb::Delivery& delivery);
void Deliver(const std::vector<Frame>& route, pb::Delivery& out);

struct FeedSource {
  const Journal& journal;
  // Fills `out` with the change's frames, if they are to be had.
  std::function<void(const Piece& piece, const Journal::Entry& change, pb::Delivery& out)> resolve;
  // Is told, at least at each heartbeat, the newest version that has been sent whole. An error ends the feed.
  std::function<absl::Status(uint64_t sent)> check;
};

// Sends the journal's changes to the request's pieces as they are recorded. See Supplier::Feed.
absl::Status ServeFeed(const FeedSource& source, const pb::FeedRequest& request, const Wait& wait,
                       const ParcelHandler& handler);

}  // namespace weightsync
