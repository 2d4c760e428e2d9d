#pragma once

#include <map>
#include <memory>
#include <set>

#include "agent/distribute/peers.h"
#include "agent/distribute/piece_source.h"

namespace weightsync::distribute {

using PieceLists = std::vector<std::shared_ptr<const PieceList>>;

// A rollout node's lists of pieces, each held once for all its ranks, and their fingerprints in the last two
// commits and any later version. Thread-safe.
class ManifestCache {
 public:
  ManifestCache(Account account, const Peers& peers) : account_(std::move(account)), peers_(peers) {}

  // The ledger counts the list, and room for its manifests, until nothing holds it.
  absl::StatusOr<std::shared_ptr<const PieceList>> ListOf(const pb::EnginePlan::Part& part);

  void Add(uint64_t version, std::shared_ptr<const pb::Manifest> manifest);
  // Null if it has none.
  std::shared_ptr<const pb::Manifest> Find(uint64_t version, const PieceList& list) const;
  // Forgets the versions before that one.
  void DropBefore(uint64_t version) {
    absl::MutexLock lock(&mutex_);
    manifests_.erase(manifests_.begin(), manifests_.lower_bound({version, 0}));
  }
  // Asks `upstream` for what it lacks. A lane's readers take turns, so that only the first needs to.
  absl::Status Describe(Search& search, std::span<ManifestRequest* const> requests, PieceSource& upstream);

 private:
  const Account account_;
  const Peers& peers_;
  absl::Mutex lists_mutex_;
  std::map<uint64_t, std::weak_ptr<const PieceList>> lists_ ABSL_GUARDED_BY(lists_mutex_);  // By key.
  mutable absl::Mutex mutex_;
  // By version and list.
  std::map<std::pair<uint64_t, uint64_t>, std::shared_ptr<const pb::Manifest>> manifests_
      ABSL_GUARDED_BY(mutex_);
  std::multiset<uint64_t> describing_ ABSL_GUARDED_BY(mutex_);  // Lanes.
};

}  // namespace weightsync::distribute
