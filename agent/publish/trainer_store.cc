#include "agent/publish/trainer_store.h"

#include "common/status.h"

namespace weightsync::publish {

void TrainerStore::Open(const pb::OpenVersion& open) {
  using Plan = pb::PublishPlan;
  const Plan& plan = open.plan();
  absl::MutexLock lock(&mutex_);
  if (attempt_.version != 0 && retain_.committed() == attempt_.version)
    screen_history_.NoteCommitted(store_.blocks());
  if (attempt_.plan.screening() != plan.screening()) {
    screen_history_.Clear();
    screened_since_ = open.version();
  }
  writable_ = open.version();
  needed_ = true;
  // First, as the last attempt's blocks may be the only hold on memory that the new plan needs.
  attempt_ = {.version = open.version(),
              .previous = retain_.committed(),
              .plan = plan,
              .screened = retain_.committed() >= screened_since_ ? retain_.committed() : 0,
              .ranks = attempt_.ranks};
  if (!open.sources().empty()) {
    store_.SetEvictable(engine_use_ != EngineUse::kReliedOn);
    plan_status_ = store_.Replan(open.sources());
    auto ranks = std::make_shared<std::map<uint64_t, RankPlan>>();
    for (const auto& [member, source] : open.sources())
      (*ranks)[member] = {
          {source.copies().begin(), source.copies().end()}, source.quantizing(), source.quantized()};
    attempt_.ranks = std::move(ranks);
  }
  store_.SetEvictable(false);
  ProtectDeltas();
  attempt_.blocks = store_.blocks();
  if (!plan_status_.ok() || attempt_.ranks == nullptr) return;
  deltas_.SetCapacity(attempt_.blocks->bytes / kDeltaShare);
  manifests_.Open(open.version(), open.incarnation(), attempt_.blocks->numbers);

  const bool for_engines = engine_use_ != EngineUse::kNone;
  const bool buffers_frozen = plan.keep_frozen() == Plan::BUFFER;
  if (!buffers_frozen && !for_engines) store_.ReleaseFrozen();
  if (plan.keep() == Plan::STORE || for_engines) {
    attempt_.tag = Tag::kStore;
  } else if (plan.keep() == Plan::BUFFER) {
    attempt_.tag = Tag::kStaging;
  } else {
    store_.Release();
  }
  const absl::Status reserved = attempt_.tag ? store_.Reserve(*attempt_.tag, Need::kCopy) : absl::OkStatus();
  if (!reserved.ok() && plan.keep() >= Plan::BUFFER)
    attempt_.refusals.set_refusal(std::string(reserved.message()));
  if (buffers_frozen || for_engines) {
    const absl::Status frozen = store_.ReserveFrozen(for_engines ? Tag::kStore : Tag::kStaging, Need::kCopy);
    if (!frozen.ok()) attempt_.refusals.set_frozen_refusal(std::string(frozen.message()));
  }
  // A whole piece has no delta to undo, so a failed publish could lose the last commit if no copy of it fits.
  if (store_.HasRoomForCopy()) attempt_.bandwidth = bandwidth_.rate();
}

absl::StatusOr<Attempt> TrainerStore::AttemptAt(uint64_t version) const {
  absl::MutexLock lock(&mutex_);
  RETURN_IF_ERROR(plan_status_);
  if (attempt_.version != version || attempt_.ranks == nullptr)
    return Unavailable("version ", version, " was aborted.");
  return attempt_;
}

absl::Status TrainerStore::CheckOpen(uint64_t version) const {
  return writable_ == version ? absl::OkStatus() : Unavailable("version ", version, " was aborted.");
}

void TrainerStore::Retain(const pb::Retain& retain) {
  absl::MutexLock lock(&mutex_);
  retain_ = retain;
  if (writable_ <= retain.closed()) writable_ = 0;
  // A snapshot's last commit outlives a publish that fails half-way, even where that has left no deltas.
  const bool spare = attempt_.plan.keep() == pb::PublishPlan::STORE || retain.spare();
  store_.Pin({retain.pinned().begin(), retain.pinned().end()}, spare ? retain.committed() : 0);
  manifests_.Retain(retain);
  deltas_.DropThrough(retain.floor());
  ProtectDeltas();
  Trim();
}

// With no snapshot, the deltas are the only form of a version that replicas count on.
void TrainerStore::ProtectDeltas() {
  const uint64_t first = retain_.delivery() == pb::Retain::OWED ? retain_.committed() : retain_.closed() + 1;
  deltas_.Protect(attempt_.Is(pb::PublishPlan::ADAMW) ? first : UINT64_MAX);
}

void TrainerStore::Trim() {
  if (writable_ != 0) return;
  // The trainer has moved to other nodes, and no replica still reads from this one.
  if (retain_.committed() > attempt_.version && retain_.floor() > attempt_.version) return Clear();
  store_.SetEvictable(retain_.delivery() != pb::Retain::OWED && engine_use_ != EngineUse::kReliedOn);
  if (engine_use_ != EngineUse::kNone) return;
  if (retain_.delivery() == pb::Retain::DELIVERED && attempt_.plan.keep() != pb::PublishPlan::STORE)
    store_.Release();
  if (!retain_.frozen_wanted()) store_.ReleaseFrozen();
}

void TrainerStore::Clear() {
  if (!needed_.exchange(false)) return;
  store_.Release();
  store_.ReleaseFrozen();
  store_.Replan({}).IgnoreError();
  deltas_.DropThrough(UINT64_MAX);
  manifests_.Clear();
  // The next trainer may have another model, so screening starts anew.
  attempt_ = {.version = attempt_.version};
}

void TrainerStore::SetEngineUse(EngineUse use) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(engine_use_, use) != use) Trim();
}

absl::Status TrainerStore::ReserveForEngines(Need need) {
  absl::MutexLock lock(&mutex_);
  store_.SetEvictable(false);
  // A buffered version stays where it is until the next replaces it.
  absl::Status reserved = store_.Reserve(store_.tag().value_or(Tag::kStore), need);
  if (reserved.ok()) reserved = store_.ReserveFrozen(Tag::kStore, need);
  Trim();
  return reserved;
}

bool TrainerStore::Holds(const Piece& piece, uint64_t target, uint64_t version) const {
  const std::shared_ptr<const store::BlockSet> blocks = store_.blocks();
  const StoredBlock* block = blocks->Holding(piece);
  if (block == nullptr) return true;  // The trainer has published in another layout since.
  absl::ReaderMutexLock lock(&block->copies->mutex);
  const store::BlockCopies::Copy& copy = block->copies->current;
  if (copy.version != store::BlockCopies::kAdopted) return copy.version >= version;
  return kernels_.Fingerprint(block->ViewOf(copy.bytes.get(), piece.box).AsConst(), piece.box.offset,
                              piece.salt) == target;
}

void TrainerStore::Adopt(const Piece& piece, const ConstView& contents, uint64_t version) {
  const std::shared_ptr<const store::BlockSet> blocks = store_.blocks();
  const StoredBlock* block = blocks->Holding(piece);
  if (block == nullptr) return;
  absl::MutexLock lock(&block->copies->mutex);
  store::BlockCopies::Copy& copy = block->copies->current;
  if (copy.bytes == nullptr || (copy.version >= version && copy.version != store::BlockCopies::kAdopted))
    return;
  kernels_.Copy(block->ViewOf(copy.bytes.get(), piece.box), contents);
  copy.version = store::BlockCopies::kAdopted;
}

}  // namespace weightsync::publish
