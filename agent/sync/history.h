#pragma once

#include <map>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "peer.pb.h"

namespace weightsync {

// What a node has been told of recent versions, for when the one that told it is gone: the last commit for a
// new coordinator, and fingerprints for a joiner. Thread-safe.
class History {
 public:
  void NoteCommit(const pb::CommitRecord& record);
  void Clear();
  pb::CommitRecord last_commit() const;
  // Zero if the node has not heard of the version.
  uint64_t IncarnationOf(uint64_t version) const;

  void NoteDescription(const pb::DescribeRequest& request, const pb::Description& description);
  // It has no fingerprints unless all are known.
  pb::Description Describe(const pb::DescribeRequest& request) const;

 private:
  struct Version {
    uint64_t incarnation = 0;
    absl::flat_hash_map<uint64_t, uint64_t> fingerprints;  // By piece.
  };

  mutable absl::Mutex mutex_;
  pb::CommitRecord last_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Version> versions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync
