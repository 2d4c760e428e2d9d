#include "agent/publish/adamw_detector.h"

#include "agent/kernels/edits.h"

namespace weightsync::publish {

absl::Status AdamWDetector::Add(const StoredBlock& block) {
  if (!block.frozen) trained_.push_back(&block);
  return blocks_.Add(block);
}

absl::Status AdamWDetector::AddPieces(const StoredBlock& block) {
  const bool marked = marks_.since() != 0 && marks_.since() <= attempt_.previous &&
                      marks_.unmarked_size() == std::ssize(publication_.memory.layout->shards) &&
                      std::cmp_less(block.shard, marks_.unmarked_size()) &&
                      marks_.unmarked(static_cast<int>(block.shard)) == 0;
  block.copies->mutex.ReaderLock();
  const bool stored = block.copies->current.bytes != nullptr;
  block.copies->mutex.ReaderUnlock();
  for (uint32_t i = 0; i < block.pieces; ++i) {
    const Piece piece = block.piece(i);
    const std::optional<uint64_t> from =
        publication_.store.manifests().Fingerprint(attempt_.previous, piece.id);
    Item& item = items_.emplace_back(Item{block, piece, stored, {piece.id, 0, from}});
    const int64_t room = std::max<int64_t>(1, publication_.RoomFor(block, piece.box.elements()));
    RETURN_IF_ERROR(AddListing(item, marked && from ? room : 0));
  }
  return absl::OkStatus();
}

absl::Status AdamWDetector::Finish() {
  RETURN_IF_ERROR(blocks_.Finish());
  for (const StoredBlock* block : trained_) RETURN_IF_ERROR(AddPieces(*block));
  RETURN_IF_ERROR(pass_.Drain(0));
  RETURN_IF_ERROR(publication_.screen.Judge(pass_));
  const int64_t slot_bytes = publication_.memory.pump->window().slot_bytes();
  for (Item& item : items_) {
    const int64_t most = std::min(MostChangesEver(item.piece.box.elements()),
                                  window::Batch::MostChanges(slot_bytes, item.block.dtype.width));
    if (!item.recorded && item.overflowed && item.marks <= most)
      RETURN_IF_ERROR(AddListing(item, item.marks));
  }
  RETURN_IF_ERROR(pass_.Drain(0));
  for (Item& item : items_) {
    if (!item.recorded) RETURN_IF_ERROR(AddWhole(item));
  }
  RETURN_IF_ERROR(pass_.Finish());

  for (auto next = items_.begin(); next != items_.end();) {
    const StoredBlock& block = next->block;
    store::ManifestEntry sum[] = {{block.key, 0}};
    for (; next != items_.end() && &next->block == &block; ++next)
      sum[0].fingerprint += next->entry.fingerprint;
    if (block.tiled) publication_.store.manifests().Record(attempt_.version, sum);
  }
  return publication_.CheckOpen();
}

absl::Status AdamWDetector::AddListing(Item& item, int64_t room) {
  ASSIGN_OR_RETURN(Step step, publication_.StepFor(room > 0 ? list::Op::kMarked : list::Op::kFingerprint,
                                                   item.block, item.piece.box, item.piece.salt));
  step.count = room;
  step.use = [this, &item](const Contents& contents) { return TakeListing(item, contents); };
  return pass_.Add(std::move(step));
}

absl::Status AdamWDetector::TakeListing(Item& item, const Contents& contents) {
  thread_local kernels::Changes changes;
  const StoredBlock& block = item.block;
  publication_.screen.Suspects(block, item.piece.id, contents);
  RETURN_IF_ERROR(publication_.CheckOpen());
  store::ManifestEntry& entry = item.entry;
  entry.fingerprint = contents.fingerprint;
  entry.changed = entry.from != entry.fingerprint;
  if (!entry.changed) return Record(item), absl::OkStatus();

  const int64_t elements = item.piece.box.elements();
  item.marks = contents.count;
  item.overflowed = contents.count > 0 && contents.positions == nullptr;
  block.copies->NoteChanges(contents.count, elements);
  if (contents.positions == nullptr || contents.count == 0 || contents.count > MostChangesEver(elements))
    return absl::OkStatus();
  if (!kernels::CopyValues(contents.positions, contents.values, contents.count, elements, block.dtype.width,
                           changes))
    return publication_.BadAnswer(block, "marks that lie outside their piece");
  const delta::FrameLabel label{entry.id, entry.from.value_or(0), entry.fingerprint};
  const std::optional<std::string> frame =
      delta::EncodeSparse(label, elements, changes, delta::Encoding::kValues);
  if (frame && publication_.AddDelta(
                   {label, delta::Encoding::kValues, block.dtype.width, elements, changes.count}, *frame))
    Record(item);
  return absl::OkStatus();
}

absl::Status AdamWDetector::AddWhole(Item& item) {
  const StoredBlock& block = item.block;
  store::ManifestEntry& entry = item.entry;
  // For a buffer, or a piece of which most has changed, the whole piece is the delta that was expected.
  entry.dense = entry.from && (item.marks > 0 || !block.parameter);
  publication_.wire_bytes += delta::WholeFrameBytes(item.piece.bytes());
  if (!entry.dense) {
    publication_.undiffed += item.piece.box.elements();
    absl::MutexLock lock(&publication_.mutex);
    publication_.unmarked.insert(block.shard);
  }
  // The next version replaces a buffered copy, so a replica that lags needs the piece as a frame.
  if (item.stored && (attempt_.tag == Tag::kStore || !entry.from)) return Record(item), absl::OkStatus();

  ASSIGN_OR_RETURN(Step step, publication_.StepFor(list::Op::kRead, block, item.piece.box, item.piece.salt));
  step.use = [this, &item](const Contents& contents) {
    const store::ManifestEntry& read = item.entry;
    RETURN_IF_ERROR(publication_.CheckOpen());
    if (contents.fingerprint != read.fingerprint)
      return publication_.BadAnswer(item.block, "bytes that do not have their fingerprint");
    const Frame whole = store::WholeFrame({read.id, read.dense ? read.from.value_or(0) : 0, read.fingerprint},
                                          contents.view, delta::Checksummed::kYes);
    const absl::Status kept = publication_.store.deltas().Add(attempt_.version, whole.header, whole.bytes);
    Record(item);
    absl::MutexLock lock(&publication_.mutex);
    if (!item.stored) publication_.lost.Update(kept);
    return absl::OkStatus();
  };
  return pass_.Add(std::move(step));
}

void AdamWDetector::Record(Item& item) {
  item.recorded = true;
  publication_.changed += item.marks;
  publication_.store.manifests().Record(attempt_.version, {&item.entry, 1});
}

}  // namespace weightsync::publish
