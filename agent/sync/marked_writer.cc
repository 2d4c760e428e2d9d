#include "agent/sync/marked_writer.h"

#include "agent/kernels/edits.h"

namespace weightsync {

absl::Status MarkedWriter::Add(const StoredBlock& block, bool marked) {
  block.copies->mutex.ReaderLock();
  const bool stored = block.copies->current.bytes != nullptr;
  block.copies->mutex.ReaderUnlock();
  for (const Piece& piece : block.pieces) {
    const std::optional<uint64_t> base =
        publication_.holdings.journal.Fingerprint(attempt_.previous, piece.id);
    Item& item = items_.emplace_back(Item{block, piece, stored, {piece.id, 0, base}});
    const int64_t room = std::max<int64_t>(1, publication_.RoomFor(block, piece.box.elements()));
    RETURN_IF_ERROR(AddListing(item, marked && base ? room : 0));
  }
  return absl::OkStatus();
}

absl::Status MarkedWriter::Finish() {
  RETURN_IF_ERROR(pass_.Drain(0));
  RETURN_IF_ERROR(publication_.screen.Judge(pass_));
  const int64_t slot_bytes = publication_.port.pump->window().slot_bytes();
  for (Item& item : items_) {
    const int64_t most = std::min(MostChangesEver(item.piece.box.elements()),
                                  Batch::MostChanges(slot_bytes, item.block.dtype.width));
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
    Journal::Entry sum[] = {{block.key, 0}};
    for (; next != items_.end() && &next->block == &block; ++next)
      sum[0].fingerprint += next->entry.fingerprint;
    if (block.tiled) publication_.holdings.journal.Record(attempt_.version, sum);
  }
  return publication_.CheckOpen();
}

absl::Status MarkedWriter::AddListing(Item& item, int64_t room) {
  absl::StatusOr<Step> step = publication_.StepFor(room > 0 ? list::Op::kMarked : list::Op::kFingerprint,
                                                   item.block, item.piece.box, item.piece.salt);
  if (!step.ok()) return step.status();
  step->count = room;
  step->use = [this, &item](const Contents& contents) { return TakeListing(item, contents); };
  return pass_.Add(*std::move(step));
}

absl::Status MarkedWriter::TakeListing(Item& item, const Contents& contents) {
  thread_local Changes changes;
  const StoredBlock& block = item.block;
  publication_.screen.Suspects(block, item.piece.id, contents);
  RETURN_IF_ERROR(publication_.CheckOpen());
  Journal::Entry& entry = item.entry;
  entry.fingerprint = contents.fingerprint;
  entry.changed = entry.base != entry.fingerprint;
  if (!entry.changed) return Record(item), absl::OkStatus();

  const int64_t elements = item.piece.box.elements();
  item.marks = contents.count;
  item.overflowed = contents.count > 0 && contents.positions == nullptr;
  block.copies->NoteChanges(contents.count, elements);
  if (contents.positions == nullptr || contents.count == 0 || contents.count > MostChangesEver(elements))
    return absl::OkStatus();
  if (!CopyValues(contents.positions, contents.values, contents.count, elements, block.dtype.width, changes))
    return publication_.Rubbish(block, "marks that lie outside their piece");
  const FrameLabel label{entry.id, entry.base.value_or(0), entry.fingerprint};
  const std::optional<std::string> frame = EncodeSparse(label, elements, changes, Encoding::kValues);
  if (frame &&
      publication_.AddDelta({label, Encoding::kValues, block.dtype.width, elements, changes.count}, *frame))
    Record(item);
  return absl::OkStatus();
}

absl::Status MarkedWriter::AddWhole(Item& item) {
  const StoredBlock& block = item.block;
  Journal::Entry& entry = item.entry;
  // For a buffer, or a piece of which most has changed, the whole piece is the delta that was expected.
  entry.dense = entry.base && (item.marks > 0 || !block.parameter);
  publication_.wire_bytes += WholeFrameBytes(item.piece.box.elements() * block.dtype.width);
  if (!entry.dense) {
    publication_.undiffed += item.piece.box.elements();
    absl::MutexLock lock(&publication_.mutex);
    publication_.unmarked.insert(block.shard);
  }
  // A staged copy goes with the next version, and a replica that lags would then find no way through this
  // one.
  if (item.stored && (attempt_.lasting || !entry.base)) return Record(item), absl::OkStatus();

  absl::StatusOr<Step> step = publication_.StepFor(list::Op::kRead, block, item.piece.box, item.piece.salt);
  if (!step.ok()) return step.status();
  step->use = [this, &item](const Contents& contents) {
    const Journal::Entry& read = item.entry;
    RETURN_IF_ERROR(publication_.CheckOpen());
    if (contents.fingerprint != read.fingerprint)
      return publication_.Rubbish(item.block, "bytes that do not have their fingerprint");
    const Frame whole = WholeFrame({read.id, read.dense ? read.base.value_or(0) : 0, read.fingerprint},
                                   contents.view, Checksummed::kYes);
    const absl::Status kept = publication_.holdings.deltas.Add(attempt_.version, whole.header, whole.bytes);
    Record(item);
    absl::MutexLock lock(&publication_.mutex);
    if (!item.stored) publication_.unkept.Update(kept);
    return absl::OkStatus();
  };
  return pass_.Add(*std::move(step));
}

void MarkedWriter::Record(Item& item) {
  item.recorded = true;
  publication_.changed += item.marks;
  publication_.holdings.journal.Record(attempt_.version, {&item.entry, 1});
}

}  // namespace weightsync
