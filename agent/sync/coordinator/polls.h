#pragma once

#include <list>
#include <map>
#include <string>

#include "agent/sync/coordinator/team.h"

namespace weightsync {

// The calls of `weightsync status` that wait for each node's state. Not thread-safe.
class Polls {
 public:
  static constexpr std::chrono::seconds kPatience{2};

  explicit Polls(Post post) : post_(std::move(post)) {}

  // `nodes` has the address of each link. Their states and `roster` are added to `overview`.
  void Open(LinkId asker, uint64_t sequence, std::map<LinkId, std::string> nodes, pb::Roster roster,
            pb::Overview overview, Time now);
  void Note(LinkId link, const pb::Event& event, Time now);
  // Answers those that are complete or late.
  void Advance(Time now);

 private:
  struct Poll {
    LinkId asker;
    std::map<LinkId, std::string> awaited;
    pb::Roster roster;
    pb::Directive answer;
    Time deadline;
  };

  const Post post_;
  std::list<Poll> open_;
};

}  // namespace weightsync
