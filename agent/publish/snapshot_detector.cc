#include "agent/publish/snapshot_detector.h"

#include <cstring>
#include <numeric>

namespace weightsync::publish {
namespace {

uint64_t SumOfPieces(std::span<const uint64_t> fingerprints) {
  return std::accumulate(fingerprints.begin(), fingerprints.end() - 1, uint64_t{0});
}

// The store now holds `version`, whose parts have these fingerprints.
template <typename FingerprintOf>
void NoteStored(const StoredBlock& block, store::BlockCopies& copies, uint64_t version,
                FingerprintOf fingerprint_of) ABSL_EXCLUSIVE_LOCKS_REQUIRED(copies.mutex) {
  copies.current.version = copies.fingerprinted = version;
  copies.fingerprints.resize(block.pieces + 1);
  for (size_t i = 0; i <= block.pieces; ++i) copies.fingerprints[i] = {block.IdOf(i), fingerprint_of(i)};
}

}  // namespace

absl::Status SnapshotDetector::Add(const StoredBlock& block) {
  store::BlockCopies& copies = *block.copies;
  copies.mutex.ReaderLock();
  const Bytes stored = copies.current.bytes;
  const bool diffs = Diffs(block, copies.current);
  copies.mutex.ReaderUnlock();
  if (stored == nullptr) return AddFingerprints(block);
  const int64_t elements = block.box.elements();
  const bool was_dense = copies.changed_share * static_cast<double>(elements) >
                         static_cast<double>(MostChanges(elements, block.dtype.width));
  return diffs && !was_dense && memory::SharedArenaOf(stored) != nullptr ? AddDiff(block, stored)
                                                                         : AddWhole(block, /*screened=*/true);
}

absl::Status SnapshotDetector::Finish() {
  RETURN_IF_ERROR(pass_.Drain(0));
  RETURN_IF_ERROR(publication_.screen.Judge(pass_));
  mutex_.Lock();
  const std::vector<const StoredBlock*> again = std::move(again_);
  mutex_.Unlock();
  for (const StoredBlock* block : again) RETURN_IF_ERROR(AddWhole(*block, /*screened=*/false));
  RETURN_IF_ERROR(pass_.Finish());
  constexpr size_t kLookAhead = 4;
  for (size_t i = 0; i < unstored_.size(); ++i) {
    const StoredBlock& later = *unstored_[std::min(i + kLookAhead, unstored_.size() - 1)].first;
    for (uint32_t part = 0; part <= later.pieces; ++part)
      attempt_.blocks->numbers->prefetch(later.IdOf(part));
    auto& [block, fingerprints] = unstored_[i];
    if (block->tiled) fingerprints.back() = SumOfPieces(fingerprints);
    RecordWhole(*block, fingerprints, {});
  }
  return publication_.CheckOpen();
}

absl::Status SnapshotDetector::AddDiff(const StoredBlock& block, const Bytes& stored) {
  ASSIGN_OR_RETURN(Step step, publication_.StepFor(list::Op::kDiff, block, block.box, block.salt));
  step.twin = ConstView::Dense(stored.get(), block.dtype.width, block.box.extent);
  step.owner = stored;
  step.arena = memory::SharedArenaOf(step.owner);
  step.count = publication_.RoomFor(block, block.box.elements());
  step.use = [this, &block](const Contents& contents) { return TakeDiff(block, contents); };
  return pass_.Add(std::move(step));
}

absl::Status SnapshotDetector::AddWhole(const StoredBlock& block, bool screened) {
  ASSIGN_OR_RETURN(Step step, publication_.StepFor(list::Op::kRead, block, block.box, block.salt));
  step.screened &= screened;
  step.use = [this, &block](const Contents& contents) { return TakeWhole(block, contents); };
  return pass_.Add(std::move(step));
}

absl::Status SnapshotDetector::AddFingerprints(const StoredBlock& block) {
  if (LeavesPieces(block) && block.tiled) return absl::OkStatus();
  auto& fingerprints = unstored_.emplace_back(&block, block.pieces + 1).second;
  const auto add = [&](uint64_t id, const Box& box, uint64_t salt, uint64_t& fingerprint) -> absl::Status {
    ASSIGN_OR_RETURN(Step step, publication_.StepFor(list::Op::kFingerprint, block, box, salt));
    step.brief = true;
    step.use = [this, &block, id, &fingerprint](const Contents& contents) {
      fingerprint = contents.fingerprint;
      publication_.screen.Suspects(block, id, contents);
      return absl::OkStatus();
    };
    return pass_.Add(std::move(step));
  };
  for (size_t i = 0; i < block.pieces && !LeavesPieces(block); ++i) {
    const Piece piece = block.piece(i);
    RETURN_IF_ERROR(add(piece.id, piece.box, piece.salt, fingerprints[i]));
  }
  return block.tiled ? absl::OkStatus() : add(block.key, block.box, block.salt, fingerprints.back());
}

absl::Status SnapshotDetector::TakeDiff(const StoredBlock& block, const Contents& contents) {
  thread_local kernels::Edits edits;
  thread_local std::vector<store::ManifestEntry> entries;
  if (publication_.screen.Suspects(block, block.key, contents)) return ReadAgain(block), absl::OkStatus();
  store::BlockCopies& copies = *block.copies;
  absl::MutexLock lock(&copies.mutex);
  RETURN_IF_ERROR(publication_.CheckOpen());
  store::BlockCopies::Copy& copy = copies.current;
  const bool sparse = contents.count <= MostChanges(block.box.elements(), block.dtype.width);
  if (contents.positions != nullptr && sparse && Diffs(block, copy)) {
    const auto stored = View::Dense(copy.bytes.get(), block.dtype.width, block.box.extent);
    ListStored(block, copies, entries);
    const uint64_t from = entries.back().fingerprint;
    if (edits.Take(stored, contents.positions, contents.values, contents.count) &&
        TakeEdits(block, copies, edits, contents.fingerprint, entries)) {
      return absl::OkStatus();
    }
    // Unless the store is damaged, or an engine has been filling it, the fault is the rank's.
    if (copy.version != store::BlockCopies::kAdopted &&
        from == kernels_.Fingerprint(stored.AsConst(), block.box.offset, block.salt)) {
      return publication_.BadAnswer(block, "changes that do not lead to their fingerprint");
    }
  }
  ReadAgain(block);
  return absl::OkStatus();
}

void SnapshotDetector::ReadAgain(const StoredBlock& block) {
  absl::MutexLock lock(&mutex_);
  again_.push_back(&block);
}

void SnapshotDetector::ListStored(const StoredBlock& block, const store::BlockCopies& copies,
                                  std::vector<store::ManifestEntry>& entries) const {
  const store::BlockCopies::Copy& copy = copies.current;
  const auto known = std::span(copies.fingerprints)
                         .first(copies.fingerprinted == copy.version ? copies.fingerprints.size() : 0);
  entries.clear();
  uint64_t sum = 0;
  for (uint32_t part = 0; part <= block.pieces; ++part) {
    store::ManifestEntry& entry = entries.emplace_back(store::ManifestEntry{block.IdOf(part), sum});
    if (part == block.pieces && block.tiled) break;
    if (const auto found = std::ranges::find(known, entry.id, &std::pair<uint64_t, uint64_t>::first);
        found != known.end()) {
      entry.fingerprint = found->second;
    } else {
      const Piece piece = part < block.pieces ? block.piece(part) : Piece{block.key, block.box, block.salt};
      entry.fingerprint = kernels_.Fingerprint(block.ViewOf(copy.bytes.get(), piece.box).AsConst(),
                                               piece.box.offset, piece.salt);
    }
    sum += entry.fingerprint;
  }
}

bool SnapshotDetector::TakeEdits(const StoredBlock& block, store::BlockCopies& copies, kernels::Edits& edits,
                                 uint64_t fingerprint, std::vector<store::ManifestEntry>& entries) {
  const int width = block.dtype.width;
  const auto stored = View::Dense(copies.current.bytes.get(), width, block.box.extent);
  const kernels::Edits::Selection all = edits.Apply(block.box.offset, block.salt);
  entries.back().fingerprint += all.rise;
  if (entries.back().fingerprint != fingerprint || !edits.all_change()) {
    kernels_.Patch(stored, all.changes, kernels::Direction::kBackward);
    return false;
  }

  bool reversible = block.pieces > 0;
  for (size_t i = 0; i < block.pieces; ++i) {
    const Piece piece = block.piece(i);
    const auto [changes, rise] = edits.Select(piece.box.Within(block.box), piece.salt);
    const delta::FrameLabel label{piece.id, entries[i].fingerprint, entries[i].fingerprint + rise};
    entries[i] = {piece.id, label.result, label.from, rise != 0};
    if (changes.count == 0) continue;
    const int64_t elements = piece.box.elements();
    const bool sparse = changes.count <= MostChanges(elements, width);
    if (!sparse && changes.count <= MostChangesEver(elements)) publication_.sent_whole = true;
    const std::optional<std::string> frame =
        sparse ? delta::EncodeSparse(label, elements, changes) : std::nullopt;
    entries[i].dense = !frame;
    if (frame &&
        publication_.AddDelta({label, delta::Encoding::kSparse, width, elements, changes.count}, *frame))
      continue;
    publication_.wire_bytes += delta::WholeFrameBytes(elements * width);
    reversible = false;
  }
  if (!reversible) {
    if (std::byte* const kept = publication_.store.store().KeepIfPinned(block, copies))
      kernels_.Patch(block.ViewOf(kept, block.box), all.changes, kernels::Direction::kBackward);
  }
  NoteStored(block, copies, attempt_.version, [&](size_t part) { return entries[part].fingerprint; });
  copies.NoteChanges(all.changes.count, block.box.elements());
  publication_.changed += all.changes.count;
  publication_.store.manifests().Record(attempt_.version, entries);
  return true;
}

absl::Status SnapshotDetector::TakeWhole(const StoredBlock& block, const Contents& contents) {
  thread_local kernels::Changes changes;
  thread_local kernels::Edits edits;
  if (publication_.screen.Suspects(block, block.key, contents)) return ReadAgain(block), absl::OkStatus();
  const auto fingerprint_of = [&](const Box& box, uint64_t salt) {
    return kernels_.Fingerprint(contents.view.Sub(box.Within(block.box)), box.offset, salt);
  };
  std::vector<uint64_t> fingerprints;
  fingerprints.reserve(block.pieces + 1);
  for (uint32_t i = 0; i < block.pieces; ++i) {
    const Piece piece = block.piece(i);
    fingerprints.push_back(fingerprint_of(piece.box, piece.salt));
  }
  fingerprints.push_back(0);
  fingerprints.back() = block.tiled ? SumOfPieces(fingerprints) : fingerprint_of(block.box, block.salt);
  if (fingerprints.back() != contents.fingerprint)
    return publication_.BadAnswer(block, "bytes that do not have their fingerprint");

  store::BlockCopies& copies = *block.copies;
  absl::MutexLock lock(&copies.mutex);
  RETURN_IF_ERROR(publication_.CheckOpen());
  store::BlockCopies::Copy& copy = copies.current;
  if (copy.bytes == nullptr) return Unavailable("version ", attempt_.version, " lost its store.");
  const auto stored = View::Dense(copy.bytes.get(), block.dtype.width, block.box.extent);
  std::vector<store::ManifestEntry> diffed;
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
      if (count <= MostChangesEver(elements)) publication_.sent_whole = true;
    }
  }
  // Frozen weights may come whole in every version, and need no second copy for that.
  if (std::memcmp(stored.data, contents.view.data, block.bytes()) != 0) {
    publication_.store.store().KeepIfPinned(block, copies);
    kernels_.Copy(stored, contents.view);
  }
  NoteStored(block, copies, attempt_.version, [&](size_t part) { return fingerprints[part]; });
  RecordWhole(block, fingerprints, diffed);
  return absl::OkStatus();
}

void SnapshotDetector::RecordWhole(const StoredBlock& block, std::span<const uint64_t> fingerprints,
                                   std::span<const store::ManifestEntry> diffed) {
  thread_local std::vector<store::ManifestEntry> entries;
  store::VersionManifests& manifests = publication_.store.manifests();
  entries.clear();
  for (size_t i = 0; i < block.pieces && !LeavesPieces(block); ++i) {
    const Piece piece = block.piece(i);
    store::ManifestEntry& entry = entries.emplace_back(store::ManifestEntry{piece.id, fingerprints[i]});
    if (block.frozen) continue;
    if (!diffed.empty()) entry.from = diffed[i].fingerprint;
    entry.changed =
        (entry.from ? entry.from : manifests.Fingerprint(attempt_.previous, piece.id)) != entry.fingerprint;
    entry.dense = entry.from && entry.changed;
    if (entry.dense || !entry.from) publication_.wire_bytes += delta::WholeFrameBytes(piece.bytes());
  }
  entries.push_back({block.key, fingerprints.back()});
  if (block.frozen) {
    const std::optional<uint64_t> known = manifests.Fingerprint(attempt_.previous, block.key);
    if (known && *known != fingerprints.back()) publication_.frozen_changed = true;
  } else if (diffed.empty() && scope_ == Scope::kPieces) {
    publication_.undiffed += block.box.elements();
  }
  manifests.Record(attempt_.version, entries);
}

}  // namespace weightsync::publish
