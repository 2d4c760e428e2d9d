#include "agent/transport/batches.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

// Frames up to this size are joined, as copying one costs less than a string of its own.
constexpr size_t kSmallFrameBytes = 4 << 10;

// A watch's frames name their own pieces, so a run of deltas, or of whole frames, shares a delivery.
void Append(pb::Delivery& delivery, pb::PieceBatch& batch) {
  if (batch.deliveries().empty() || batch.deliveries().rbegin()->delta() != delivery.delta())
    batch.add_deliveries()->set_delta(delivery.delta());
  pb::Delivery& shared = *batch.mutable_deliveries()->rbegin();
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

absl::StatusOr<QueriedPieces> QueriedPieces::Unpack(const pb::PieceQuery& query) {
  using Get = pb::PieceQuery::Get;
  QueriedPieces pieces;
  for (const pb::PackedList& packed : query.lists()) {
    ASSIGN_OR_RETURN(pieces.lists_.emplace_back(), PieceList::Unpack(packed.pieces(), packed.source()));
    pieces.ends_.push_back(pieces.size() + pieces.lists_.back().size());
  }
  if (!query.has_get()) return pieces;
  const Get& get = query.get();
  if (std::cmp_less(std::min({get.known_size(), get.held_size(), get.targets_size()}), pieces.size()))
    return Unavailable("a query for pieces is malformed.");
  const absl::flat_hash_set<uint32_t> answered(get.answered().begin(), get.answered().end());
  for (int i = 0; std::cmp_less(i, pieces.size()); ++i) {
    if (answered.contains(i)) continue;
    Wanted& wanted = pieces.wanted_.emplace_back(Wanted{static_cast<uint32_t>(i)});
    if ((get.known(i) & Get::HELD) != 0) wanted.held = get.held(i);
    if ((get.known(i) & Get::TARGET) != 0) wanted.target = get.targets(i);
  }
  return pieces;
}

std::pair<const PieceList*, uint32_t> QueriedPieces::Locate(uint32_t number) const {
  const size_t list = std::ranges::upper_bound(ends_, number) - ends_.begin();
  return {&lists_[list], number - (ends_[list] - lists_[list].size())};
}

Piece QueriedPieces::operator[](uint32_t number) const {
  const auto [list, index] = Locate(number);
  return (*list)[index];
}

int64_t DeliveryBytes(const pb::Delivery& delivery) {
  int64_t bytes = 0;
  for (const std::string& frame : delivery.frames()) bytes += std::ssize(frame);
  return bytes;
}

void Deliver(std::span<const Frame> route, pb::Delivery& out) {
  for (const Frame& frame : route) out.add_frames(frame.bytes.data(), frame.bytes.size());
  out.set_delta(!route.empty() && route.front().header.label.from != 0);
}

absl::Status BatchWriter::Added(int64_t bytes) {
  return (bytes_ += bytes) >= kBatchBytes || batch_.deliveries_size() >= kBatchPieces ? Send()
                                                                                      : absl::OkStatus();
}

absl::Status BatchWriter::Add(pb::Manifest manifest) {
  const int64_t bytes = manifest.fingerprints_size() * int64_t{sizeof(uint64_t)};
  *batch_.add_manifests() = std::move(manifest);
  return Added(bytes);
}

absl::Status BatchWriter::Send() {
  pb::PieceBatch full = std::exchange(batch_, {});
  batch_.set_version(full.version());
  bytes_ = 0;
  heartbeat_ = Clock::now() + kHeartbeat;
  return handler_(std::move(full), nullptr);
}

absl::Status BatchWriter::Flush() {
  if (!batch_.deliveries().empty() || !batch_.manifests().empty()) return Send();
  if (Clock::now() < heartbeat_) return absl::OkStatus();
  heartbeat_ = Clock::now() + kHeartbeat;
  return handler_({}, nullptr);
}

absl::Status ServeWatch(const WatchedVersions& versions, const pb::PieceQuery& query,
                        const std::vector<const PieceList*>& lists, const Wait& wait,
                        const BatchHandler& handler) {
  absl::flat_hash_map<uint64_t, std::pair<uint32_t, uint32_t>> wanted;  // By id: a list, and an index in it.
  for (int list = 0; list < query.lists_size(); ++list) {
    for (uint32_t i = 0; i < lists[list]->size() && !query.lists(list).no_frames(); ++i)
      wanted.try_emplace(lists[list]->id(i), list, i);
  }
  BatchWriter out(handler);
  std::vector<const PieceList*> undescribed;
  // Manifests overtake the frames that are still to be sent, so that an update can begin on those that came.
  const auto describe = [&] {
    absl::Status sent;
    std::erase_if(undescribed, [&](const PieceList* list) {
      std::optional<pb::Manifest> manifest = versions.manifest(*list, out.batch().version());
      if (!manifest) return false;
      if (sent.ok()) sent = out.Add(*std::move(manifest));
      return true;
    });
    return sent;
  };
  pb::Delivery delivery;
  int64_t room = 0;
  for (store::ChangeLog::Cursor cursor{query.version() + 1};;) {
    RETURN_IF_ERROR(wait.interrupt.status());
    RETURN_IF_ERROR(versions.check(cursor.version - 1));
    RETURN_IF_ERROR(out.Flush());
    const std::optional<store::ChangeLog::News> news = versions.changes.Read(cursor, out.heartbeat());
    if (!news) continue;
    if (news->version != out.batch().version()) {
      out.batch().set_version(news->version);
      undescribed = lists;
      room = query.watch().max_bytes();
    }
    RETURN_IF_ERROR(describe());
    for (const uint64_t id : news->pieces) wanted.prefetch(id);
    for (const uint64_t id : news->pieces) {
      const auto piece = wanted.find(id);
      if (piece == wanted.end() || room <= 0) continue;
      delivery.Clear();
      versions.frames(*lists[piece->second.first], piece->second.second, news->version, delivery);
      const int64_t bytes = DeliveryBytes(delivery);
      if (bytes == 0 || (room -= bytes) < 0) continue;
      Append(delivery, out.batch());
      RETURN_IF_ERROR(out.Added(bytes));
      if (out.batch().deliveries().empty()) RETURN_IF_ERROR(describe());
    }
    if (!news->closed) continue;
    out.batch().set_closed(true);
    RETURN_IF_ERROR(out.Send());
  }
}

}  // namespace weightsync::transport
