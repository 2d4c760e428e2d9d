#pragma once

#include <list>
#include <optional>
#include <string>
#include <utility>

#include "common/clock.h"

namespace weightsync::coordinator {

// Who has gone lately, and why. Without it, a sync would look healthier for each replica that it lost.
class Departures {
 public:
  // A replica's group and name. The trainer's are empty.
  using Key = std::pair<std::string, std::string>;
  struct Entry {
    Key key;
    bool lost;
    std::string cause;
    std::optional<Time> at;
  };

  // One of its ranks has gone. The first loss is the one that is kept.
  void Note(const Key& key, bool lost, const std::string& cause);
  // One has joined. The first rank of a replica with a new name takes the place of one that its group lost.
  void Forget(const Key& key, bool first);
  void Advance(Time now);

  const std::list<Entry>& entries() const { return entries_; }

 private:
  std::list<Entry> entries_;  // The oldest first.
};

}  // namespace weightsync::coordinator
