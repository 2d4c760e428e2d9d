#include "agent/transport/batches.h"

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

// The most that aligning a frame skips.
constexpr int64_t kFrameSlack = memory::kAlignment;

// The first offset from `least` on that is aligned as `like` is.
int64_t AlignedLike(int64_t least, int64_t like) {
  return least + ((like - least) % memory::kAlignment + memory::kAlignment) % memory::kAlignment;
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

std::vector<const PieceList*> QueriedPieces::pointers() const {
  std::vector<const PieceList*> pointers;
  pointers.reserve(lists_.size());
  for (const PieceList& list : lists_) pointers.push_back(&list);
  return pointers;
}

int64_t RoomFor(std::span<const PieceList* const> lists) {
  int64_t bytes = 0;
  for (const PieceList* list : lists)
    bytes += list->bytes() + list->size() * (delta::kHeaderBytes + kFrameSlack);
  return bytes;
}

bool BatchBuilder::Fits(int64_t bytes) const {
  return batch_->deliveries_size() < kBatchPieces && (used_ == 0 || used_ + kFrameSlack + bytes <= capacity_);
}

char* BatchBuilder::Place(int64_t offset, int64_t bytes, bool whole) {
  if (buffer_ == nullptr && whole && pool_ != nullptr) buffer_ = pool_->TakeSpare(offset + bytes);
  if (buffer_ == nullptr || offset + bytes > capacity_) {
    const Bytes outgrown =
        std::exchange(buffer_, HeapBuffer(capacity_ = std::max(capacity_, offset + bytes)));
    if (outgrown != nullptr) std::memcpy(buffer_.get(), outgrown.get(), used_);
  }
  std::memset(buffer_.get() + used_, 0, offset - used_);
  used_ = offset + bytes;
  return reinterpret_cast<char*>(buffer_.get()) + offset;
}

void BatchBuilder::Add(std::span<const Frame> route, pb::Delivery& to) {
  if (route.empty()) return;
  const bool whole = route.front().header.encoding == delta::Encoding::kWhole;
  to.set_offset(whole ? AlignedLike(used_, -delta::kHeaderBytes) : used_);
  to.set_delta(route.front().header.label.from != 0);
  char* next = Place(to.offset(), store::SizeOf(route), whole);
  for (const Frame& frame : route) {
    next = std::ranges::copy(frame.bytes, next).out;
    to.add_sizes(frame.bytes.size());
  }
}

std::span<char> BatchBuilder::AddWhole(int64_t piece_bytes, pb::Delivery& to) {
  const int64_t bytes = delta::WholeFrameBytes(piece_bytes);
  to.set_offset(AlignedLike(used_, -delta::kHeaderBytes));
  to.add_sizes(bytes);
  return {Place(to.offset(), bytes, /*whole=*/true), static_cast<size_t>(bytes)};
}

void BatchBuilder::Drop(pb::Delivery& delivery) {
  has_holes_ |= !delivery.sizes().empty();
  delivery.clear_offset();
  delivery.clear_sizes();
}

void BatchBuilder::DropLast() {
  const pb::Delivery& last = *batch_->deliveries().rbegin();
  if (!last.sizes().empty()) used_ = last.offset();
  batch_->mutable_deliveries()->RemoveLast();
}

void BatchBuilder::JoinLast() {
  const int count = batch_->deliveries_size();
  const int64_t end_before = std::exchange(joined_end_, used_);
  if (count < 2) return;
  pb::Delivery& before = *batch_->mutable_deliveries(count - 2);
  const pb::Delivery& last = batch_->deliveries(count - 1);
  if (before.delta() != last.delta() || end_before != last.offset()) return;
  before.mutable_sizes()->Add(last.sizes().begin(), last.sizes().end());
  batch_->mutable_deliveries()->RemoveLast();
}

void BatchBuilder::CloseHoles() {
  std::vector<pb::Delivery*> placed;
  for (pb::Delivery& delivery : *batch_->mutable_deliveries()) {
    if (!delivery.sizes().empty()) placed.push_back(&delivery);
  }
  std::ranges::sort(placed, {}, &pb::Delivery::offset);
  used_ = 0;
  for (pb::Delivery* delivery : placed) {
    const int64_t offset = AlignedLike(used_, delivery->offset());
    std::memmove(buffer_.get() + offset, buffer_.get() + delivery->offset(), FrameBytes(*delivery));
    Place(offset, FrameBytes(*delivery), /*whole=*/false);
    delivery->set_offset(offset);
  }
}

std::pair<std::shared_ptr<pb::PieceBatch>, Payload> BatchBuilder::Finish() {
  if (std::exchange(has_holes_, false)) CloseHoles();
  std::pair<std::shared_ptr<pb::PieceBatch>, Payload> full{
      std::exchange(batch_, NewPooledMessage<pb::PieceBatch>()),
      {std::exchange(buffer_, nullptr), std::exchange(used_, 0)}};
  batch_->set_version(full.first->version());
  capacity_ = std::min(capacity_, kBufferBytes);
  return full;
}

absl::Status BatchWriter::Add(pb::Manifest manifest) {
  manifest_bytes_ += manifest.fingerprints_size() * int64_t{sizeof(uint64_t)};
  *batch().add_manifests() = std::move(manifest);
  return manifest_bytes_ >= kBufferBytes ? Send() : absl::OkStatus();
}

absl::Status BatchWriter::Send() {
  auto [batch, payload] = builder_.Finish();
  manifest_bytes_ = 0;
  heartbeat_ = Clock::now() + kHeartbeat;
  return handler_(std::move(*batch), payload);
}

absl::Status BatchWriter::Flush() {
  if (!batch().deliveries().empty() || !batch().manifests().empty()) return Send();
  if (Clock::now() < heartbeat_) return absl::OkStatus();
  heartbeat_ = Clock::now() + kHeartbeat;
  return handler_({}, {});
}

absl::Status ServeWatch(const WatchedVersions& versions, const pb::PieceQuery& query,
                        const std::vector<const PieceList*>& lists, const Wait& wait,
                        const BatchHandler& handler) {
  absl::flat_hash_map<uint64_t, std::pair<uint32_t, uint32_t>> wanted;  // By id: a list, and an index in it.
  for (int list = 0; list < query.lists_size(); ++list) {
    for (uint32_t i = 0; i < lists[list]->size() && !query.lists(list).no_frames(); ++i)
      wanted.try_emplace(lists[list]->id(i), list, i);
  }
  BatchWriter out(handler, versions.pool, RoomFor(lists));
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
    const std::span<const uint64_t> changed(news->pieces.data(),
                                            versions.has_frames() ? news->pieces.size() : 0);
    for (const uint64_t id : changed) wanted.prefetch(id);
    for (const uint64_t id : changed) {
      const auto piece = wanted.find(id);
      if (piece == wanted.end() || room <= 0) continue;
      const PieceList& list = *lists[piece->second.first];
      const uint32_t index = piece->second.second;
      if (!out.builder().Fits(delta::WholeFrameBytes(list.elements(index) * list.width(index)))) {
        RETURN_IF_ERROR(out.Send());
        RETURN_IF_ERROR(describe());
      }
      pb::Delivery& delivery = *out.batch().add_deliveries();
      versions.frames(list, index, news->version, out.builder(), delivery);
      const int64_t bytes = FrameBytes(delivery);
      bytes == 0 || (room -= bytes) < 0 ? out.builder().DropLast() : out.builder().JoinLast();
    }
    if (!news->closed) continue;
    out.batch().set_closed(true);
    RETURN_IF_ERROR(out.Send());
  }
}

}  // namespace weightsync::transport
