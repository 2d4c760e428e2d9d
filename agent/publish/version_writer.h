#pragma once

#include "absl/container/flat_hash_set.h"
#include "agent/publish/publication.h"

namespace weightsync::publish {

// What one rank's part of a publish came to.
struct Published {
  pb::Filled filled;
  int64_t elements = 0;
  int64_t changed = 0;
  absl::Status refusal;   // Why some delta could not be kept.
  bool deferred = false;  // Nothing has been read yet.
};

// Takes one version in from one trainer rank: fingerprints it, encodes its changes and keeps its bytes. Used
// from the rank's thread.
class VersionWriter {
 public:
  VersionWriter(TrainerStore& store, Attempt attempt, uint64_t member, const RankMemory& memory);

  absl::StatusOr<Published> Write(const pb::Marks& marks, const Wait& wait);
  // Once a deferred version is delivered, gives the blocks their fingerprints, for later joiners. It reads
  // only what no fetch has.
  absl::Status Complete(const Wait& wait);
  // Each shard that the rank is to fill, with each dtype that it fills it in.
  std::set<std::pair<uint32_t, std::string>> Casts() const;

 private:
  absl::Status Read(const pb::Marks& marks, const Wait& wait, Published& published);
  // The frozen blocks in which every element is as in the previous version.
  absl::StatusOr<absl::flat_hash_set<const StoredBlock*>> FindUnchanged(Publication& publication,
                                                                        const Wait& wait) const;
  // Gives a frozen block its fingerprints of the previous version. False if it must be read after all.
  bool CarryOver(const StoredBlock& block);
  // Fingerprints what other ranks hold too.
  absl::Status SumCopies(const Wait& wait, pb::Filled& filled) const;

  TrainerStore& store_;
  const Attempt attempt_;
  const uint64_t member_;
  const RankMemory& memory_;
  std::span<const StoredBlock> blocks_;  // The rank's own.
};

}  // namespace weightsync::publish
