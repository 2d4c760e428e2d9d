#pragma once

#include <map>

#include "agent/sync/coordinator/team.h"

namespace weightsync {

// Finds out whether replicas' nodes have staged a version. Nodes are asked only while a trainer waits for
// that.
class Staging {
 public:
  explicit Staging(const Post& post) : post_(post) {}

  // Whether nothing more is on its way to the team's nodes. Asks those of which it is not known.
  bool Done(const Team& team, uint64_t version, Time now);
  void Note(LinkId link, uint64_t version) { nodes_[link].staged = version; }
  void Forget(LinkId link) { nodes_.erase(link); }

 private:
  struct Node {
    uint64_t staged = 0;
    Time ask_again = Time::min();
  };

  const Post& post_;
  std::map<LinkId, Node> nodes_;
};

}  // namespace weightsync
