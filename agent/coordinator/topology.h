#pragma once

#include <map>
#include <vector>

#include "agent/coordinator/replica.h"

namespace weightsync::coordinator {

// Says which rollout nodes pass pieces on to which. Ranks of the same layout need the same pieces, and make a
// lane. Its nodes form a chain, so that each sends no more than it receives. Every chain has its nodes in the
// order in which they got their first engine rank, so there is no cycle, and a joiner changes nothing for the
// others but that the last now has a node after it.
class Topology {
 public:
  // Works everything out anew, from the replicas' members.
  void Rebuild(const Replicas& replicas, const SyncState& sync);
  // Whether two nodes need the same pieces.
  bool relayed() const { return relayed_; }
  // Sets the node's chains, and the memory that its engine ranks are going to need.
  void Describe(ConnectionId node, pb::Retain& retain) const;

 private:
  // A node, as one lane sees it.
  struct LaneNode {
    bool subscribed = false;
    bool keeps_copy = false;
  };
  struct Node {
    std::string address;
    std::map<uint64_t, LaneNode> lanes;  // By layout hash.
    int64_t set_aside_bytes = 0;
    std::vector<pb::Chain> chains;
  };

  void Chain(uint64_t lane, const std::vector<Node*>& nodes);

  std::vector<ConnectionId> order_;
  std::map<ConnectionId, Node> nodes_;
  bool relayed_ = false;
};

}  // namespace weightsync::coordinator
