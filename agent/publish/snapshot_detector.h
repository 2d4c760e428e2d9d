#pragma once

#include <deque>
#include <span>
#include <vector>

#include "agent/kernels/edits.h"
#include "agent/publish/detector.h"

namespace weightsync::publish {

// Compares each block with the store's copy of its last version, and takes it whole if there is none. The
// rank only ever reads the store. It lists what differs, and the agent patches the store, keeping those
// changes only if they lead to the rank's own fingerprint. A block with no memory is only fingerprinted.
class SnapshotDetector final : public Detector {
 public:
  enum class Scope {
    kPieces,
    kBlocks,  // Another detector sees to the pieces of the blocks that are not frozen.
  };

  SnapshotDetector(Publication& publication, const Wait& wait, Scope scope = Scope::kPieces)
      : publication_(publication), scope_(scope), pass_(publication.memory.pump, wait) {}

  absl::Status Add(const StoredBlock& block) override;
  absl::Status Finish() override;

 private:
  absl::Status AddDiff(const StoredBlock& block, const Bytes& stored);
  absl::Status AddWhole(const StoredBlock& block, bool screened);
  absl::Status AddFingerprints(const StoredBlock& block);

  absl::Status TakeDiff(const StoredBlock& block, const Contents& contents);
  absl::Status TakeWhole(const StoredBlock& block, const Contents& contents);
  void ReadAgain(const StoredBlock& block);
  // Gives the edits to the store and encodes them, or undoes them unless they lead to `fingerprint`.
  // `entries` are ListStored's from before.
  bool TakeEdits(const StoredBlock& block, store::BlockCopies& copies, kernels::Edits& edits,
                 uint64_t fingerprint, std::vector<store::ManifestEntry>& entries)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(copies.mutex);
  // The entries of the block's pieces and then of the block, with the fingerprints that the store's copy has.
  void ListStored(const StoredBlock& block, const store::BlockCopies& copies,
                  std::vector<store::ManifestEntry>& entries) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(copies.mutex);
  // The same entries, for a block that has no deltas. `fingerprints` are in the same order.
  void RecordWhole(const StoredBlock& block, std::span<const uint64_t> fingerprints,
                   std::span<const store::ManifestEntry> diffed);

  bool Diffs(const StoredBlock& block, const store::BlockCopies::Copy& copy) const {
    return attempt_.Is(pb::PublishPlan::SNAPSHOT) && copy.version != 0 && !block.frozen;
  }
  bool LeavesPieces(const StoredBlock& block) const { return scope_ == Scope::kBlocks && !block.frozen; }
  int64_t MostChanges(int64_t elements, int width) const {
    return publication_.store.bandwidth().MostChanges(elements, width, attempt_.bandwidth);
  }

  Publication& publication_;
  const Attempt& attempt_ = publication_.attempt;
  const HostKernels& kernels_ = publication_.store.kernels();
  const Scope scope_;
  // Each with its parts' fingerprints. Its own is last, and is read only if the pieces do not add up to it.
  std::deque<std::pair<const StoredBlock*, absl::InlinedVector<uint64_t, 3>>> unstored_;
  absl::Mutex mutex_;
  std::vector<const StoredBlock*> again_ ABSL_GUARDED_BY(mutex_);  // To be read whole after all.
  Pass pass_;                                                      // Last, as its steps use the rest.
};

}  // namespace weightsync::publish
