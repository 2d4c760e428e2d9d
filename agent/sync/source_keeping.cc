// Which of a source's blocks have memory, and for how long.

#include "agent/sync/source.h"

namespace weightsync {
namespace {

// A lagging replica's deltas may take this fraction of the store's size.
constexpr int64_t kDeltaShare = 4;

}  // namespace

void Source::Open(const pb::OpenVersion& open) {
  absl::MutexLock keeping(&keeping_);
  if (opened_ != 0 && retain_.committed() == opened_) history_.NoteCommitted(holdings_.store.blocks());
  if (std::exchange(screening_, open.screening()) != open.screening()) {
    history_.Clear();
    screened_since_ = open.version();
  }
  writable_ = opened_ = open.version();
  needed_ = true;
  {
    absl::MutexLock lock(&mutex_);
    attempt_ = Attempt();  // Its blocks may be the last hold on memory that the new plan needs.
  }
  Store& store = holdings_.store;
  if (open.replanned()) plan_status_ = store.Replan(open.plans());
  Attempt attempt{.version = open.version(),
                  .previous = retain_.committed(),
                  .diff = open.diff(),
                  .marked = open.marked(),
                  .screening = open.screening(),
                  .previous_screened = retain_.committed() >= screened_since_,
                  .blocks = store.blocks()};
  holdings_.deltas.SetCapacity(attempt.blocks->bytes / kDeltaShare);
  holdings_.journal.Open(open.version(), open.incarnation());

  snapshot_ = open.keep() == pb::OpenVersion::STORE;
  if (!open.stage_base() && !kept_) store.ReleaseBase();
  if (open.keep() == pb::OpenVersion::NOTHING && !kept_) {
    store.Release();
    attempt.bare = true;
  } else {
    const absl::Status reserved = store.Reserve(snapshot_ || kept_ ? Tag::kStore : Tag::kStaging);
    if (open.keep() != pb::OpenVersion::NOTHING) attempt.unkept = std::string(reserved.message());
    attempt.lasting = kept_;
  }
  if (open.stage_base() || kept_)
    attempt.base_unkept = std::string(store.StageBase(kept_ ? Tag::kStore : Tag::kStaging).message());
  // A whole piece has no delta to undo, so a failed publish could lose the last commit if no copy of it fits.
  if (store.HasRoomForCopy()) attempt.link_rate = holdings_.link.rate();
  absl::MutexLock lock(&mutex_);
  if (open.replanned()) copies_.clear();
  for (const auto& [member, plan] : open.plans())
    copies_[member].assign(plan.copies().begin(), plan.copies().end());
  attempt_ = plan_status_.ok() ? absl::StatusOr<Attempt>(std::move(attempt)) : plan_status_;
}

void Source::Retain(const pb::Retain& retain) {
  absl::MutexLock keeping(&keeping_);
  retain_ = retain;
  if (writable_ <= retain.closed()) writable_ = 0;
  std::vector<uint64_t> versions(retain.pinned().begin(), retain.pinned().end());
  // A snapshot's last commit outlives a publish that fails half-way, even where that has left no deltas.
  holdings_.store.Pin(versions, snapshot_ || retain.spare() ? retain.committed() : 0);
  versions.push_back(retain.committed());
  holdings_.journal.CloseThrough(retain.closed());
  holdings_.journal.Trim(retain.floor(), versions);
  holdings_.deltas.DropThrough(retain.floor());
  Trim();
}

void Source::Trim() {
  // The trainer has moved to other nodes, and no replica still reads from this one.
  const bool superseded = retain_.committed() > opened_ && retain_.floor() > opened_;
  if (superseded) needed_ = false;
  if (writable_ != 0) return;
  if (superseded || (retain_.delivered() && !snapshot_ && !kept_)) holdings_.store.Release();
  if (superseded || (!retain_.base_wanted() && !kept_)) holdings_.store.ReleaseBase();
}

void Source::Release() {
  absl::MutexLock keeping(&keeping_);
  needed_ = false;
  screening_ = pb::SCREEN_NOTHING;  // The next trainer may have another model.
  holdings_.store.Release();
  holdings_.store.ReleaseBase();
  holdings_.deltas.DropThrough(UINT64_MAX);
  holdings_.journal.Trim(UINT64_MAX, {});
}

void Source::SetKept(bool kept) {
  absl::MutexLock keeping(&keeping_);
  if (std::exchange(kept_, kept) && !kept) Trim();
}

absl::Status Source::ReserveKept() {
  absl::MutexLock keeping(&keeping_);
  // A staged version stays where it is until the next replaces it.
  RETURN_IF_ERROR(holdings_.store.Reserve(holdings_.store.tag().value_or(Tag::kStore)));
  return holdings_.store.StageBase(Tag::kStore);
}

bool Source::Holds(const Piece& piece, uint64_t target, uint64_t version) const {
  const std::shared_ptr<const BlockSet> blocks = holdings_.store.blocks();
  const StoredBlock* block = blocks->Holding(piece);
  if (block == nullptr) return true;  // The trainer has published in another layout since.
  absl::ReaderMutexLock lock(&block->copies->mutex);
  const BlockCopies::Copy& copy = block->copies->current;
  if (copy.version != BlockCopies::kAdopted) return copy.version >= version;
  return kernels_.Fingerprint(block->ViewOf(copy.bytes.get(), piece.box).AsConst(), piece.box.offset,
                              piece.salt) == target;
}

void Source::Adopt(const Piece& piece, const ConstView& contents, uint64_t version) {
  const std::shared_ptr<const BlockSet> blocks = holdings_.store.blocks();
  const StoredBlock* block = blocks->Holding(piece);
  if (block == nullptr || block->dtype.width != contents.width) return;
  absl::MutexLock lock(&block->copies->mutex);
  BlockCopies::Copy& copy = block->copies->current;
  if (copy.bytes == nullptr || (copy.version >= version && copy.version != BlockCopies::kAdopted)) return;
  kernels_.Copy(block->ViewOf(copy.bytes.get(), piece.box), contents);
  copy.version = BlockCopies::kAdopted;
}

}  // namespace weightsync
