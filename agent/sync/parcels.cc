#include "agent/sync/parcels.h"

#include "common/status.h"

namespace weightsync {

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
  absl::flat_hash_map<uint64_t, Piece> wanted;
  for (const pb::Piece& message : request.pieces()) {
    const Piece piece(message);
    wanted.emplace(piece.id, piece);
  }
  Journal::Cursor cursor{request.after_version() + 1};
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
    for (const Journal::Entry& change : news->changes) {
      const auto piece = wanted.find(change.id);
      if (piece == wanted.end() || room <= 0) continue;
      pb::Delivery delivery;
      source.resolve(piece->second, change, delivery);
      room -= SizeOf(delivery);
      if (delivery.frames_size() == 0 || room < 0) continue;
      bytes += SizeOf(delivery);
      *parcel.add_deliveries() = std::move(delivery);
      if (bytes >= kParcelBytes) RETURN_IF_ERROR(send(false));
    }
    if (bytes > 0 || news->closed) RETURN_IF_ERROR(send(news->closed));
    if (news->closed) room = request.max_bytes();
  }
}

}  // namespace weightsync
