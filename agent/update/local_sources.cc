#include "agent/update/local_sources.h"

#include <deque>

namespace weightsync::update {
namespace {

// The trainer fills one while the engine empties another, and the third covers the time between.
constexpr int kLiveBuffers = 3;

// The pieces that share a buffer.
struct BufferFill {
  struct Read {
    PieceRequest& request;
    const StoredBlock& block;
    store::Loan loan;
    std::optional<uint64_t> fingerprint;
  };

  BufferFill(const publish::PieceServer& server, const Wait& wait) : reader(server.NewReader(wait)) {}

  std::deque<Read> reads;
  publish::LiveTensorReader reader;  // Last, as its steps use the reads.
};

// Null unless the piece may be lent. From GPU to GPU is quicker than any loan.
const StoredBlock* LendableBlock(const publish::PieceServer& server, const store::BlockSet& blocks,
                                 const Piece& piece, const Search& search) {
  const StoredBlock* block = search.reader == Search::Reader::kTakesLoans ? blocks.Holding(piece) : nullptr;
  return block == nullptr || (search.gpu != nullptr && server.ServesOnDevice(*block)) ? nullptr : block;
}

int64_t RoomFor(const PieceRequest& request) {
  return memory::RoundUp(request.list->elements(request.index) * request.list->width(request.index),
                         memory::kAlignment);
}

}  // namespace

absl::Status StoreSource::Describe(Search& search, std::span<distribute::ManifestRequest* const> requests) {
  for (distribute::ManifestRequest* request : requests) {
    if (request->list->source() != self_) continue;
    if (auto manifest = server_.Describe(*request->list, search.version.number, search.version.incarnation,
                                         search.may_defer, search.wait))
      request->manifest = std::make_shared<const pb::Manifest>(*std::move(manifest));
  }
  return absl::OkStatus();
}

absl::Status StoreSource::Get(Search& search, Requests requests, Handler handler) {
  const std::shared_ptr<const store::BlockSet> blocks = server_.blocks();
  for (PieceRequest* request : requests) {
    if (!request->target || request->list->source() != self_) continue;
    const uint64_t target = request->target.value_or(0);
    if (auto route = server_.deltas().Replay(request->id(), request->held, target)) {
      RETURN_IF_ERROR(handler(*request, {*std::move(route)}));
      continue;
    }
    const Piece piece = request->piece();
    const StoredBlock* block = LendableBlock(server_, *blocks, piece, search);
    std::optional<store::Loan> loan =
        block == nullptr ? std::nullopt : server_.Lend(*block, piece, target, search.version.number);
    if (!loan) continue;
    loan->delta = server_.ChangedDensely(piece.id, request->held);
    RETURN_IF_ERROR(handler(*request, {.loan = std::move(loan)}));
  }
  return absl::OkStatus();
}

absl::Status LiveSource::Get(Search& search, Requests requests, Handler handler) {
  const std::shared_ptr<const store::BlockSet> blocks = server_.blocks();
  std::vector<std::pair<PieceRequest*, const StoredBlock*>> live;
  int64_t total = 0;
  for (PieceRequest* request : requests) {
    if (request->list->source() != self_) continue;
    const StoredBlock* block = LendableBlock(server_, *blocks, request->piece(), search);
    if (block == nullptr || publish::PieceServer::Stores(*block)) continue;
    live.emplace_back(request, block);
    total += RoomFor(*request);
  }
  const int64_t buffer_bytes = std::min(total, slot_bytes_ / kBlockBytes * kBlockBytes);
  const int64_t arena_bytes = total > buffer_bytes ? kLiveBuffers * buffer_bytes : total;
  // A refusal would count as pressure, and the pieces can do without.
  if (live.empty() || account_.Headroom() < 2 * arena_bytes) return absl::OkStatus();
  const absl::StatusOr<Bytes> arena = memory::MapArena(account_, Tag::kStaging, "pieces between two ranks",
                                                       arena_bytes, memory::Sharing::kWritable);
  if (!arena.ok()) return absl::OkStatus();

  std::deque<BufferFill> fills;
  auto next = live.begin();
  for (int turn = 0; next != live.end() || !fills.empty(); fills.pop_front()) {
    while (next != live.end() && fills.size() < kLiveBuffers - 1) {
      RETURN_IF_ERROR(pass_.Drain(kLiveBuffers - 1 - static_cast<int>(fills.size())));
      BufferFill& fill = fills.emplace_back(server_, search.wait);
      std::byte* const buffer = arena->get() + turn++ % kLiveBuffers * buffer_bytes;
      for (int64_t used = 0; next != live.end() && used + RoomFor(*next->first) <= buffer_bytes; ++next) {
        const auto [request, block] = *next;
        const Piece piece = request->piece();
        BufferFill::Read& read = fill.reads.emplace_back(BufferFill::Read{
            *request, *block, {ConstView::Dense(buffer + used, piece.width, piece.box.extent), *arena}});
        fill.reader.ReadInto(*block, piece, read.loan, read.fingerprint);
        used += RoomFor(*request);
      }
      fill.reader.Start();
    }
    fills.front().reader.Finish().IgnoreError();
    for (auto& [request, block, loan, fingerprint] : fills.front().reads) {
      // The rank may yet write to the buffer, so it cannot be used again.
      if (!fingerprint) return pass_.Flush();
      if (request.target ? request.target != fingerprint
                         : !server_.RecordDeferred(block, request.id(), search.version.number, *fingerprint))
        continue;
      request.target = fingerprint;
      loan.delta = server_.ChangedDensely(request.id(), request.held);
      RETURN_IF_ERROR(handler(request, request.held == fingerprint
                                           ? distribute::Delivery()
                                           : distribute::Delivery{.loan = std::move(loan)}));
    }
    RETURN_IF_ERROR(pass_.Flush());
  }
  return absl::OkStatus();
}

absl::Status AuditSnapshotSource::Get(Search&, Requests requests, Handler handler) {
  for (PieceRequest* request : snapshot_ != nullptr ? requests : Requests()) {
    const Piece piece = request->piece();
    const std::optional<ConstView> copy = snapshot_->ViewOf(table_.shard(request->number), piece.box);
    if (!copy || kernels_.Fingerprint(*copy, piece.box.offset, piece.salt) != request->target) continue;
    ++count_;
    RETURN_IF_ERROR(
        handler(*request, {{store::WholeFrame({piece.id, 0, request->target.value_or(0)}, *copy)}}));
  }
  return absl::OkStatus();
}

}  // namespace weightsync::update
