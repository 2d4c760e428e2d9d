#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "common/clock.h"

namespace weightsync {

// What a trainer's node has published, or a feed has staged: the fingerprints of each recent version, and
// which pieces it changed. It holds no weight bytes. Thread-safe.
class Journal {
 public:
  struct Entry {
    uint64_t id;  // Of a piece, or the key of a block.
    uint64_t fingerprint;
    // The fingerprint that the piece was compared with, if it was.
    std::optional<uint64_t> base;
    bool changed = false;
    // So much changed that the whole piece is its smallest delta.
    bool dense = false;
  };

  // A reader's place: the version that it is in, and how many of its changes it has had.
  struct Cursor {
    uint64_t version;
    size_t read = 0;
  };

  struct News {
    uint64_t version;
    std::vector<Entry> changes;
    bool closed;  // The version has no more changes.
  };

  // See pb::CommitRecord::incarnation.
  void Open(uint64_t version, uint64_t incarnation = 0);
  // The same, but earlier versions stay open, and it may be there already.
  void Add(uint64_t version);
  // Ignored if the version is not held.
  void Record(uint64_t version, std::span<const Entry> entries);
  void CloseThrough(uint64_t version);
  // Drops the closed versions up to `floor`, and any past the limit, except those in `keep`.
  void Trim(uint64_t floor, const std::vector<uint64_t>& keep);

  // The held versions, each with its incarnation.
  std::map<uint64_t, uint64_t> Incarnations() const;
  std::optional<uint64_t> Fingerprint(uint64_t version, uint64_t id) const;
  // Whether a held version changed the piece densely from this fingerprint.
  bool ChangedDensely(uint64_t piece, uint64_t from) const;

  // The changes past `cursor`, which moves on. Nothing if there are none by the deadline.
  std::optional<News> Read(Cursor& cursor, Time deadline) const;

 private:
  struct Version {
    uint64_t incarnation = 0;
    absl::flat_hash_map<uint64_t, Entry> entries;
    std::vector<Entry> changed;
    bool closed = false;
  };

  // With as much room as the version that was last written took.
  Version Blank(uint64_t incarnation) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  size_t last_entries_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t last_changes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Version> versions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync
