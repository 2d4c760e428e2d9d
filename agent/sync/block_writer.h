#pragma once

#include <deque>
#include <span>
#include <vector>

#include "agent/kernels/edits.h"
#include "agent/sync/publication.h"

namespace weightsync {

// Takes a rank's blocks into the store and the journal, with their deltas if the store has their last
// version. The rank only ever reads the store. It lists what differs, and the agent patches the store,
// keeping those changes only if they lead to the rank's own fingerprint. Used from one thread.
class BlockWriter {
 public:
  BlockWriter(Publication& publication, const HostKernels& kernels, const Wait& wait)
      : publication_(publication),
        attempt_(publication.attempt),
        kernels_(kernels),
        pass_(publication.port.pump, wait) {}

  // A block with no memory is only fingerprinted. Under the AdamW detector, the pieces of a block that is not
  // frozen are left to MarkedWriter.
  absl::Status Add(const StoredBlock& block);
  absl::Status Finish();

 private:
  // The block's own is last, and is read only if the pieces do not add up to it.
  struct Fingerprints {
    const StoredBlock* block;
    std::vector<uint64_t> of_parts;
  };

  absl::Status AddDiff(const StoredBlock& block, const Bytes& stored);
  absl::Status AddWhole(const StoredBlock& block, bool screened);
  absl::Status AddFingerprints(const StoredBlock& block);

  absl::Status TakeDiff(const StoredBlock& block, const Contents& contents);
  absl::Status TakeWhole(const StoredBlock& block, const Contents& contents);
  void ReadAgain(const StoredBlock& block);
  // Gives the edits to the store and encodes them, or undoes them unless they lead to `fingerprint`.
  // `entries` are ListStored's from before.
  bool TakeEdits(const StoredBlock& block, BlockCopies& copies, Edits& edits, uint64_t fingerprint,
                 std::vector<Journal::Entry>& entries) ABSL_EXCLUSIVE_LOCKS_REQUIRED(copies.mutex);
  // The entries of the block's pieces and then of the block, with the fingerprints that the store's copy has.
  void ListStored(const StoredBlock& block, const BlockCopies& copies,
                  std::vector<Journal::Entry>& entries) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(copies.mutex);
  // The same entries, for a block that has no deltas. `fingerprints` are in the same order.
  void RecordWhole(const StoredBlock& block, std::span<const uint64_t> fingerprints,
                   std::span<const Journal::Entry> diffed);

  bool Diffs(const StoredBlock& block, const BlockCopies::Copy& copy) const {
    return attempt_.diff && copy.version != 0 && !block.frozen;
  }
  bool LeavesPieces(const StoredBlock& block) const { return attempt_.marked && !block.frozen; }
  int64_t MostChanges(int64_t elements, int width) const {
    return publication_.holdings.link.MostChanges(elements, width, attempt_.link_rate);
  }

  Publication& publication_;
  const Attempt& attempt_;
  const HostKernels& kernels_;
  std::deque<Fingerprints> unstored_;
  absl::Mutex mutex_;
  std::vector<const StoredBlock*> again_ ABSL_GUARDED_BY(mutex_);  // To be read whole after all.
  Pass pass_;                                                      // Last, as its steps use the rest.
};

}  // namespace weightsync
