#include "agent/sync/parcels.h"

#include "absl/container/flat_hash_map.h"
#include "common/status.h"

namespace weightsync {
namespace {

// A string for each would cost more than copying one that is no larger.
constexpr size_t kSmallFrameBytes = 4 << 10;

// A feed's frames name their own pieces, so those that count alike share a delivery.
void Append(pb::Delivery& delivery, pb::Parcel& parcel) {
  if (parcel.deliveries().empty() || parcel.deliveries().rbegin()->delta() != delivery.delta())
    parcel.add_deliveries()->set_delta(delivery.delta());
  pb::Delivery& shared = *parcel.mutable_deliveries()->rbegin();
  for (std::string& frame : *delivery.mutable_frames()) {
    const bool joins = frame.size() <= kSmallFrameBytes && !shared.sizes().empty() &&
                       *shared.sizes().rbegin() <= kSmallFrameBytes;
    shared.add_sizes(frame.size());
    if (joins) {
      shared.mutable_frames()->rbegin()->append(frame);
    } else {
      shared.add_frames(std::move(frame));
    }
  }
}

}  // namespace

int64_t SizeOf(const pb::Delivery& delivery) {
  int64_t bytes = 0;
  for (const std::string& frame : delivery.frames()) bytes += std::ssize(frame);
  return bytes;
}

void Deliver(const std::vector<Frame>& route, pb::Delivery& out) {
  for (const Frame& frame : route) out.add_frames(frame.bytes.data(), frame.bytes.size());
  out.set_delta(!route.empty() && route.front().header.label.base != 0);
}

absl::Status ServeFeed(const FeedSource& source, const pb::FeedRequest& request, const Wait& wait,
                       const ParcelHandler& handler) {
  // Small entries, as a model of many tensors has a cache miss for each.
  const std::vector<Piece> pieces(request.pieces().begin(), request.pieces().end());
  absl::flat_hash_map<uint64_t, const Piece*> wanted(pieces.size());
  for (const Piece& piece : pieces) wanted.emplace(piece.id, &piece);
  Journal::Cursor cursor{request.after_version() + 1};
  pb::Delivery delivery;
  int64_t room = request.max_bytes();
  Time beat = Clock::now() + kHeartbeat;
  const auto hand_over = [&](pb::Parcel&& parcel) {
    beat = Clock::now() + kHeartbeat;
    return handler(std::move(parcel), nullptr);
  };
  while (true) {
    RETURN_IF_ERROR(wait.interrupt.status());
    RETURN_IF_ERROR(source.check(cursor.version - 1));
    if (Clock::now() >= beat) RETURN_IF_ERROR(hand_over({}));
    const std::optional<Journal::News> news = source.journal.Read(cursor, beat);
    if (!news) continue;
    pb::Parcel parcel;
    int64_t bytes = 0;
    const auto send = [&](bool closed) {
      parcel.set_version(news->version);
      parcel.set_closed(closed);
      bytes = 0;
      return hand_over(std::exchange(parcel, {}));
    };
    for (const Journal::Entry& change : news->changes) wanted.prefetch(change.id);
    for (const Journal::Entry& change : news->changes) {
      const auto piece = wanted.find(change.id);
      if (piece == wanted.end() || room <= 0) continue;
      delivery.Clear();
      source.resolve(*piece->second, change, delivery);
      room -= SizeOf(delivery);
      if (delivery.frames_size() == 0 || room < 0) continue;
      bytes += SizeOf(delivery);
      Append(delivery, parcel);
      if (bytes >= kParcelBytes) RETURN_IF_ERROR(send(false));
    }
    if (bytes > 0 || news->closed) RETURN_IF_ERROR(send(news->closed));
    if (news->closed) room = request.max_bytes();
  }
}

}  // namespace weightsync
