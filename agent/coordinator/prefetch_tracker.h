#pragma once

#include <map>

#include "agent/coordinator/rank_group.h"

namespace weightsync::coordinator {

// Finds out whether replicas' nodes have prefetched a version. It asks only while a trainer waits.
class PrefetchTracker {
 public:
  explicit PrefetchTracker(const Post& post) : post_(post) {}

  // Whether nothing more is on its way to the group's nodes. Asks those of which it is not known.
  bool Done(const RankGroup& ranks, uint64_t version, Time now);
  void Note(ConnectionId connection, uint64_t version) { nodes_[connection].prefetched = version; }
  void Forget(ConnectionId connection) { nodes_.erase(connection); }

 private:
  struct Node {
    uint64_t prefetched = 0;
    Time ask_again = Time::min();
  };

  const Post& post_;
  std::map<ConnectionId, Node> nodes_;
};

}  // namespace weightsync::coordinator
