#pragma once

#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "agent/sync/coordinator/board.h"

namespace weightsync {

class Replica;
// By group and name.
using Replicas = std::map<std::pair<std::string, std::string>, Replica>;

// Says which rollout nodes pass pieces on to which. Ranks of the same layout need the same pieces, and make a
// lane. Its nodes form a chain, so that each sends no more than it receives. A node is given only nodes that
// came before it, so there is no cycle, and a joiner changes nothing for the others.
class Relays {
 public:
  Relays(const Replicas& replicas, std::function<void()> announce)
      : replicas_(replicas), announce_(std::move(announce)) {}

  // Some member has come, gone, changed its layout, or begun or ceased to follow.
  void Invalidate() { stale_ = true; }
  // Tells the nodes now, if that has happened. One that began to follow before it knew its feeder would go to
  // the source.
  void Announce() const {
    if (stale_) announce_();
  }
  // Call it after Invalidate, and before the methods below. False if nothing has changed.
  bool Review(const Spec& spec);

  // Whether two nodes need the same pieces; and whether two keep a base of them.
  bool shared() const { return shared_; }
  bool shared_by_bases() const { return shared_by_bases_; }

  // Tells the member's round on `version` where else to fetch.
  void Route(const Replica& replica, const Member& member, uint64_t version, pb::Round& round);
  // Forgets the rounds whose pieces the nodes are told to drop.
  void Retain(const pb::Retain& retain);
  void SetFeeders(LinkId link, pb::Retain& retain) const;

 private:
  struct Place {
    const Replica* replica;
    const Member* member;
    bool keeps_base;
  };
  struct Stop {
    LinkId link;
    std::string address;
  };

  void ChainFeeds();

  const Replicas& replicas_;
  const std::function<void()> announce_;
  bool stale_ = false;
  bool shared_ = false;
  bool shared_by_bases_ = false;
  std::map<uint64_t, std::vector<Place>> lanes_;  // By layout hash.
  // The nodes that keep what they fetch, by version, lane and the version that their ranks started from.
  std::map<std::tuple<uint64_t, uint64_t, uint64_t>, std::vector<Stop>> chains_;
  std::vector<LinkId> following_;  // In the order in which they began.
  std::map<LinkId, std::vector<pb::Retain::Feeders>> feeders_;
};

}  // namespace weightsync
