#pragma once

#include <deque>

#include "agent/publish/snapshot_detector.h"

namespace weightsync::publish {

// Makes each piece a frame of the values that the rank has marked as it followed its optimizer, or else keeps
// the piece whole. It needs no snapshot.
class AdamWDetector final : public Detector {
 public:
  AdamWDetector(Publication& publication, const pb::Marks& marks, const Wait& wait)
      : publication_(publication),
        marks_(marks),
        blocks_(publication, wait, SnapshotDetector::Scope::kBlocks),
        pass_(publication.memory.pump, wait) {}

  absl::Status Add(const StoredBlock& block) override;
  absl::Status Finish() override;

 private:
  struct Item {
    const StoredBlock& block;
    const Piece piece;
    bool stored;
    store::ManifestEntry entry;
    int64_t marks = 0;
    bool overflowed = false;  // There was no room to list them.
    bool recorded = false;
  };

  absl::Status AddPieces(const StoredBlock& block);
  // With no `room`, the piece is only fingerprinted.
  absl::Status AddListing(Item& item, int64_t room);
  absl::Status TakeListing(Item& item, const Contents& contents);
  absl::Status AddWhole(Item& item);
  void Record(Item& item);

  Publication& publication_;
  const Attempt& attempt_ = publication_.attempt;
  const pb::Marks& marks_;
  SnapshotDetector blocks_;  // Fills whatever memory the blocks have, before the marks are read.
  std::vector<const StoredBlock*> trained_;
  std::deque<Item> items_;
  Pass pass_;  // Last, as its steps use the rest.
};

}  // namespace weightsync::publish
