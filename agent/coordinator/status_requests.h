#pragma once

#include <list>
#include <map>
#include <string>

#include "agent/coordinator/rank_group.h"

namespace weightsync::coordinator {

// The calls of `weightsync status` that wait for each node's state. Not thread-safe.
class StatusRequests {
 public:
  static constexpr std::chrono::seconds kPatience{2};

  explicit StatusRequests(Post post) : post_(std::move(post)) {}

  // `nodes` has the address of each connection. Their states and `roster` are added to `overview`.
  void Open(ConnectionId asker, uint64_t sequence, std::map<ConnectionId, std::string> nodes,
            pb::Roster roster, pb::Overview overview, Time now);
  void Note(ConnectionId connection, const pb::Event& event, Time now);
  // Answers those that are complete or late.
  void Advance(Time now);

 private:
  struct Poll {
    ConnectionId asker;
    std::map<ConnectionId, std::string> awaited;
    pb::Roster roster;
    pb::Directive answer;
    Time deadline;
  };

  const Post post_;
  std::list<Poll> open_;
};

}  // namespace weightsync::coordinator
