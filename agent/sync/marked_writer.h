#pragma once

#include <deque>

#include "agent/sync/publication.h"

namespace weightsync {

// The AdamW detector's part of a publish: makes each piece a frame of the values that the rank has marked, or
// else keeps it whole. It comes after BlockWriter has finished. Used from one thread.
class MarkedWriter {
 public:
  MarkedWriter(Publication& publication, const Wait& wait)
      : publication_(publication), attempt_(publication.attempt), pass_(publication.port.pump, wait) {}

  // `marked` says whether the rank has marks for the block's shard.
  absl::Status Add(const StoredBlock& block, bool marked);
  absl::Status Finish();

 private:
  struct Item {
    const StoredBlock& block;
    const Piece& piece;
    bool stored;
    Journal::Entry entry;
    int64_t marks = 0;
    bool overflowed = false;  // There was no room to list them.
    bool recorded = false;
  };

  // With no `room`, the piece is only fingerprinted.
  absl::Status AddListing(Item& item, int64_t room);
  absl::Status TakeListing(Item& item, const Contents& contents);
  absl::Status AddWhole(Item& item);
  void Record(Item& item);

  Publication& publication_;
  const Attempt& attempt_;
  std::deque<Item> items_;
  Pass pass_;  // Last, as its steps use the rest.
};

}  // namespace weightsync
