#include "agent/sync/block_writer.h"

#include <cstring>
#include <numeric>

namespace weightsync {
namespace {

uint64_t SumOfPieces(std::span<const uint64_t> fingerprints) {
  return std::accumulate(fingerprints.begin(), fingerprints.end() - 1, uint64_t{0});
}

uint64_t IdOf(const StoredBlock& block, size_t part) {
  return part < block.pieces.size() ? block.pieces[part].id : block.key;
}

// The store now holds `version`, whose parts have these fingerprints.
template <typename FingerprintOf>
void NoteStored(const StoredBlock& block, BlockCopies& copies, uint64_t version, FingerprintOf fingerprint_of)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(copies.mutex) {
  copies.current.version = copies.fingerprinted = version;
  copies.fingerprints.resize(block.pieces.size() + 1);
  for (size_t i = 0; i <= block.pieces.size(); ++i)
    copies.fingerprints[i] = {IdOf(block, i), fingerprint_of(i)};
}

}  // namespace

absl::Status BlockWriter::Add(const StoredBlock& block) {
  BlockCopies& copies = *block.copies;
  copies.mutex.ReaderLock();
  const Bytes stored = copies.current.bytes;
  const bool diffs = Diffs(block, copies.current);
  copies.mutex.ReaderUnlock();
  if (stored == nullptr) return AddFingerprints(block);
  const int64_t elements = block.box.elements();
  const bool was_dense = copies.changed_share * static_cast<double>(elements) >
                         static_cast<double>(MostChanges(elements, block.dtype.width));
  return diffs && !was_dense && SharedArenaOf(stored) != nullptr ? AddDiff(block, stored)
                                                                 : AddWhole(block, /*screened=*/true);
}

absl::Status BlockWriter::Finish() {
  RETURN_IF_ERROR(pass_.Drain(0));
  RETURN_IF_ERROR(publication_.screen.Judge(pass_));
  mutex_.Lock();
  const std::vector<const StoredBlock*> again = std::move(again_);
  mutex_.Unlock();
  for (const StoredBlock* block : again) RETURN_IF_ERROR(AddWhole(*block, /*screened=*/false));
  RETURN_IF_ERROR(pass_.Finish());
  for (auto& [block, fingerprints] : unstored_) {
    if (block->tiled) fingerprints.back() = SumOfPieces(fingerprints);
    RecordWhole(*block, fingerprints, {});
  }
  return publication_.CheckOpen();
}

absl::Status BlockWriter::AddDiff(const StoredBlock& block, const Bytes& stored) {
  absl::StatusOr<Step> step = publication_.StepFor(list::Op::kDiff, block, block.box, block.salt);
  if (!step.ok()) return step.status();
  step->twin = ConstView::Dense(stored.get(), block.dtype.width, block.box.extent);
  step->owner = stored;
  step->arena = SharedArenaOf(step->owner);
  step->count = publication_.RoomFor(block, block.box.elements());
  step->use = [this, &block](const Contents& contents) { return TakeDiff(block, contents); };
  return pass_.Add(*std::move(step));
}

absl::Status BlockWriter::AddWhole(const StoredBlock& block, bool screened) {
  absl::StatusOr<Step> step = publication_.StepFor(list::Op::kRead, block, block.box, block.salt);
  if (!step.ok()) return step.status();
  step->screened &= screened;
  step->use = [this, &block](const Contents& contents) { return TakeWhole(block, contents); };
  return pass_.Add(*std::move(step));
}

absl::Status BlockWriter::AddFingerprints(const StoredBlock& block) {
  if (LeavesPieces(block) && block.tiled) return absl::OkStatus();
  std::vector<uint64_t>& fingerprints =
      unstored_.emplace_back(Fingerprints{&block, std::vector<uint64_t>(block.pieces.size() + 1)}).of_parts;
  const auto add = [&](uint64_t id, const Box& box, uint64_t salt, uint64_t& fingerprint) {
    absl::StatusOr<Step> step = publication_.StepFor(list::Op::kFingerprint, block, box, salt);
    if (!step.ok()) return step.status();
    step->brief = true;
    step->use = [this, &block, id, &fingerprint](const Contents& contents) {
      fingerprint = contents.fingerprint;
      publication_.screen.Suspects(block, id, contents);
      return absl::OkStatus();
    };
    return pass_.Add(*std::move(step));
  };
  for (size_t i = 0; i < block.pieces.size() && !LeavesPieces(block); ++i)
    RETURN_IF_ERROR(add(block.pieces[i].id, block.pieces[i].box, block.pieces[i].salt, fingerprints[i]));
  return block.tiled ? absl::OkStatus() : add(block.key, block.box, block.salt, fingerprints.back());
}

absl::Status BlockWriter::TakeDiff(const StoredBlock& block, const Contents& contents) {
  thread_local Edits edits;
  thread_local std::vector<Journal::Entry> entries;
  if (publication_.screen.Suspects(block, block.key, contents)) return ReadAgain(block), absl::OkStatus();
  BlockCopies& copies = *block.copies;
  absl::MutexLock lock(&copies.mutex);
  RETURN_IF_ERROR(publication_.CheckOpen());
  BlockCopies::Copy& copy = copies.current;
  const bool sparse = contents.count <= MostChanges(block.box.elements(), block.dtype.width);
  if (contents.positions != nullptr && sparse && Diffs(block, copy)) {
    const auto stored = View::Dense(copy.bytes.get(), block.dtype.width, block.box.extent);
    ListStored(block, copies, entries);
    const uint64_t base = entries.back().fingerprint;
    if (edits.Take(stored, contents.positions, contents.values, contents.count) &&
        TakeEdits(block, copies, edits, contents.fingerprint, entries)) {
      return absl::OkStatus();
    }
    // Unless the store is damaged, or an engine has been filling it, the fault is the rank's.
    if (copy.version != BlockCopies::kAdopted &&
        base == kernels_.Fingerprint(stored.AsConst(), block.box.offset, block.salt)) {
      return publication_.Rubbish(block, "changes that do not lead to their fingerprint");
    }
  }
  ReadAgain(block);
  return absl::OkStatus();
}

void BlockWriter::ReadAgain(const StoredBlock& block) {
  absl::MutexLock lock(&mutex_);
  again_.push_back(&block);
}

void BlockWriter::ListStored(const StoredBlock& block, const BlockCopies& copies,
                             std::vector<Journal::Entry>& entries) const {
  const BlockCopies::Copy& copy = copies.current;
  const auto known = std::span(copies.fingerprints)
                         .first(copies.fingerprinted == copy.version ? copies.fingerprints.size() : 0);
  const auto add = [&](uint64_t id, const Box& box, uint64_t salt) {
    const auto found = std::ranges::find(known, id, &std::pair<uint64_t, uint64_t>::first);
    entries.push_back(
        {id, found != known.end()
                 ? found->second
                 : kernels_.Fingerprint(block.ViewOf(copy.bytes.get(), box).AsConst(), box.offset, salt)});
  };
  entries.clear();
  uint64_t sum = 0;
  for (const Piece& piece : block.pieces) {
    add(piece.id, piece.box, piece.salt);
    sum += entries.back().fingerprint;
  }
  block.tiled ? entries.push_back({block.key, sum}) : add(block.key, block.box, block.salt);
}

bool BlockWriter::TakeEdits(const StoredBlock& block, BlockCopies& copies, Edits& edits, uint64_t fingerprint,
                            std::vector<Journal::Entry>& entries) {
  const int width = block.dtype.width;
  const auto stored = View::Dense(copies.current.bytes.get(), width, block.box.extent);
  const Edits::Selection all = edits.Apply(block.box.offset, block.salt);
  entries.back().fingerprint += all.rise;
  if (entries.back().fingerprint != fingerprint || !edits.all_change()) {
    kernels_.Patch(stored, all.changes, Direction::kBackward);
    return false;
  }

  bool reversible = !block.pieces.empty();
  for (size_t i = 0; i < block.pieces.size(); ++i) {
    const Piece& piece = block.pieces[i];
    const auto [changes, rise] = edits.Select(piece.box.Within(block.box), piece.salt);
    const FrameLabel label{piece.id, entries[i].fingerprint, entries[i].fingerprint + rise};
    entries[i] = {piece.id, label.result, label.base, rise != 0};
    if (changes.count == 0) continue;
    const int64_t elements = piece.box.elements();
    const bool sparse = changes.count <= MostChanges(elements, width);
    if (!sparse && changes.count <= MostChangesEver(elements)) publication_.hastened = true;
    const std::optional<std::string> frame = sparse ? EncodeSparse(label, elements, changes) : std::nullopt;
    entries[i].dense = !frame;
    if (frame && publication_.AddDelta({label, Encoding::kSparse, width, elements, changes.count}, *frame))
      continue;
    publication_.wire_bytes += WholeFrameBytes(elements * width);
    reversible = false;
  }
  if (!reversible) {
    if (std::byte* const kept = publication_.holdings.store.KeepIfPinned(block, copies))
      kernels_.Patch(block.ViewOf(kept, block.box), all.changes, Direction::kBackward);
  }
  NoteStored(block, copies, attempt_.version, [&](size_t part) { return entries[part].fingerprint; });
  copies.NoteChanges(all.changes.count, block.box.elements());
  publication_.changed += all.changes.count;
  publication_.holdings.journal.Record(attempt_.version, entries);
  return true;
}

absl::Status BlockWriter::TakeWhole(const StoredBlock& block, const Contents& contents) {
  thread_local Changes changes;
  thread_local Edits edits;
  if (publication_.screen.Suspects(block, block.key, contents)) return ReadAgain(block), absl::OkStatus();
  const auto fingerprint_of = [&](const Box& box, uint64_t salt) {
    return kernels_.Fingerprint(contents.view.Sub(box.Within(block.box)), box.offset, salt);
  };
  std::vector<uint64_t> fingerprints;
  fingerprints.reserve(block.pieces.size() + 1);
  for (const Piece& piece : block.pieces) fingerprints.push_back(fingerprint_of(piece.box, piece.salt));
  fingerprints.push_back(0);
  fingerprints.back() = block.tiled ? SumOfPieces(fingerprints) : fingerprint_of(block.box, block.salt);
  if (fingerprints.back() != contents.fingerprint)
    return publication_.Rubbish(block, "bytes that do not have their fingerprint");

  BlockCopies& copies = *block.copies;
  absl::MutexLock lock(&copies.mutex);
  RETURN_IF_ERROR(publication_.CheckOpen());
  BlockCopies::Copy& copy = copies.current;
  if (copy.bytes == nullptr) return Unavailable("version ", attempt_.version, " lost its store.");
  const auto stored = View::Dense(copy.bytes.get(), block.dtype.width, block.box.extent);
  std::vector<Journal::Entry> diffed;
  if (Diffs(block, copy)) {
    const int64_t elements = block.box.elements();
    const int64_t limit = MostChanges(elements, block.dtype.width);
    const int64_t count = kernels_.Diff(contents.view, stored.AsConst(), limit, changes);
    ListStored(block, copies, diffed);
    if (count <= limit) {
      if (edits.Take(stored, changes) && TakeEdits(block, copies, edits, contents.fingerprint, diffed))
        return absl::OkStatus();
      diffed.clear();  // The changes lead elsewhere, so the store is damaged and is no snapshot.
    } else {
      copies.NoteChanges(count, elements);
      publication_.changed += count;
      if (count <= MostChangesEver(elements)) publication_.hastened = true;
    }
  }
  // A frozen base may come whole in every version, and needs no second copy for that.
  if (std::memcmp(stored.data, contents.view.data, block.bytes()) != 0) {
    publication_.holdings.store.KeepIfPinned(block, copies);
    kernels_.Copy(stored, contents.view);
  }
  NoteStored(block, copies, attempt_.version, [&](size_t part) { return fingerprints[part]; });
  RecordWhole(block, fingerprints, diffed);
  return absl::OkStatus();
}

void BlockWriter::RecordWhole(const StoredBlock& block, std::span<const uint64_t> fingerprints,
                              std::span<const Journal::Entry> diffed) {
  thread_local std::vector<Journal::Entry> entries;
  Journal& journal = publication_.holdings.journal;
  entries.clear();
  for (size_t i = 0; i < block.pieces.size() && !LeavesPieces(block); ++i) {
    const Piece& piece = block.pieces[i];
    Journal::Entry& entry = entries.emplace_back(Journal::Entry{piece.id, fingerprints[i]});
    if (block.frozen) continue;
    if (!diffed.empty()) entry.base = diffed[i].fingerprint;
    entry.changed =
        (entry.base ? entry.base : journal.Fingerprint(attempt_.previous, piece.id)) != entry.fingerprint;
    entry.dense = entry.base && entry.changed;
    if (entry.dense || !entry.base)
      publication_.wire_bytes += WholeFrameBytes(piece.box.elements() * block.dtype.width);
  }
  entries.push_back({block.key, fingerprints.back()});
  if (block.frozen) {
    const std::optional<uint64_t> known = journal.Fingerprint(attempt_.previous, block.key);
    if (known && *known != fingerprints.back()) publication_.base_changed = true;
  } else if (diffed.empty() && !attempt_.marked) {
    publication_.undiffed += block.box.elements();
  }
  journal.Record(attempt_.version, entries);
}

}  // namespace weightsync
