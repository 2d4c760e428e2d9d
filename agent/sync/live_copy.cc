#include "agent/sync/live_copy.h"

#include <deque>

namespace weightsync {
namespace {

// The trainer fills one while the engine empties another, and the third covers the time between.
constexpr int kBuffers = 3;

int64_t BytesOf(const Peer::Want& want) {
  return RoundUp(want.piece->box.elements() * want.width, kAlignment);
}

// The wants that share a buffer.
struct BufferFill {
  struct Read {
    size_t want;
    Loan loan;
    std::optional<uint64_t> fingerprint;
  };

  BufferFill(const Origin& origin, const Wait& wait) : borrowing(origin.Borrow(wait)) {}

  std::deque<Read> reads;
  Borrowing borrowing;  // Last, as its steps use the reads.
};

}  // namespace

absl::Status CopyLive(Origin& origin, const Account& account, uint64_t version,
                      std::span<const Peer::Want> wants, int64_t slot_bytes, Pass& pass, const Wait& wait,
                      const LiveHandler& handler) {
  int64_t total = 0;
  for (const Peer::Want& want : wants) total += BytesOf(want);
  const int64_t buffer_bytes = std::min(total, slot_bytes / kBlockBytes * kBlockBytes);
  if (buffer_bytes == 0) return absl::OkStatus();
  const int64_t arena_bytes = total > buffer_bytes ? kBuffers * buffer_bytes : total;
  // A refusal would count as pressure, and the pieces can do without.
  if (account.ledger.Headroom(account.sync) < 2 * arena_bytes) return absl::OkStatus();
  const absl::StatusOr<Bytes> arena = MapArena(account.WithoutEviction(), Tag::kStaging,
                                               "pieces between two ranks", arena_bytes, Sharing::kWritable);
  if (!arena.ok()) return absl::OkStatus();

  const std::shared_ptr<const BlockSet> blocks = origin.blocks();
  std::deque<BufferFill> fills;
  size_t next = 0;
  for (int turn = 0; next < wants.size() || !fills.empty();) {
    while (next < wants.size() && fills.size() < kBuffers - 1) {
      RETURN_IF_ERROR(pass.Drain(kBuffers - 1 - static_cast<int>(fills.size())));
      BufferFill& fill = fills.emplace_back(origin, wait);
      std::byte* const buffer = arena->get() + turn++ % kBuffers * buffer_bytes;
      for (int64_t used = 0; next < wants.size() && used + BytesOf(wants[next]) <= buffer_bytes; ++next) {
        const Peer::Want& want = wants[next];
        const StoredBlock* block = blocks->Holding(*want.piece);
        if (block == nullptr || block->dtype.width != want.width) continue;
        BufferFill::Read& read = fill.reads.emplace_back(BufferFill::Read{
            next, {ConstView::Dense(buffer + used, want.width, want.piece->box.extent), *arena}});
        fill.borrowing.ReadInto(*block, *want.piece, read.loan, read.fingerprint);
        used += BytesOf(want);
      }
      if (fill.reads.empty() && next < wants.size()) ++next;  // It is larger than a buffer.
      fill.borrowing.Start();
    }
    BufferFill& fill = fills.front();
    fill.borrowing.Finish().IgnoreError();
    for (auto& [number, loan, fingerprint] : fill.reads) {
      // The rank may yet write to the buffer, so it cannot be used again.
      if (!fingerprint) return pass.Flush();
      const Peer::Want& want = wants[number];
      if (want.target ? want.target != fingerprint
                      : !origin.Admit(*blocks->Holding(*want.piece), want.piece->id, version, *fingerprint))
        continue;
      loan.delta = origin.ChangedDensely(want.piece->id, want.held);
      RETURN_IF_ERROR(handler(number, *fingerprint, want.held == fingerprint ? nullptr : &loan));
    }
    RETURN_IF_ERROR(pass.Flush());
    fills.pop_front();
  }
  return absl::OkStatus();
}

}  // namespace weightsync
