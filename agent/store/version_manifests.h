#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "agent/plan/piece_list.h"
#include "agent/store/change_log.h"

namespace weightsync::store {

struct ManifestEntry {
  uint64_t id;  // Of a piece, or the key of a block.
  uint64_t fingerprint;
  // The fingerprint that the piece was compared with, if it was.
  std::optional<uint64_t> from;
  bool changed = false;
  // So much changed that the whole piece is its smallest delta.
  bool dense = false;
};

// The fingerprints that a trainer's node has published, in 8 bytes each. It keeps those of the open version,
// the committed one and the ones that rounds read, so a replica that lags costs it nothing. Thread-safe.
class VersionManifests {
 public:
  using Numbers = absl::flat_hash_map<uint64_t, uint32_t>;

  // `numbers` has every id that can be recorded. See pb::CommitRecord::incarnation.
  void Open(uint64_t version, uint64_t incarnation, std::shared_ptr<const Numbers> numbers);
  // An id's first entry stands. Ignored if the version is not held.
  void Record(uint64_t version, std::span<const ManifestEntry> entries);
  void Retain(const pb::Retain& retain);
  void Clear();

  // The held versions, each with its incarnation.
  std::map<uint64_t, uint64_t> Incarnations() const;
  std::optional<uint64_t> Fingerprint(uint64_t version, uint64_t id) const;
  // Of a committed version, if it has them all.
  std::optional<pb::Manifest> Of(const PieceList& list, uint64_t version) const;
  // Whether one of the last few versions changed the piece densely from this fingerprint.
  bool ChangedDensely(uint64_t piece, uint64_t from) const;
  // What the piece was, if that version is one of them and changed it densely.
  std::optional<uint64_t> DenseFrom(uint64_t version, uint64_t piece) const;
  const ChangeLog& changes() const { return changes_; }

 private:
  struct Version {
    std::optional<uint64_t> Find(uint64_t id) const;

    uint64_t incarnation;
    std::shared_ptr<const Numbers> numbers;
    std::vector<uint64_t> fingerprints;
    std::vector<bool> recorded;
  };

  void DropUnread(uint64_t before) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  ChangeLog changes_;
  mutable absl::Mutex mutex_;
  uint64_t committed_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<uint64_t> pinned_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Version> versions_ ABSL_GUARDED_BY(mutex_);
  // By version and piece.
  std::map<uint64_t, absl::flat_hash_map<uint64_t, uint64_t>> dense_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::store
