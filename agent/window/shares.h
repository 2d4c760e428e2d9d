#pragma once

#include <map>
#include <memory>

#include "agent/memory/arena.h"
#include "agent/window/channel.h"

namespace weightsync {

// The arenas that one rank has mapped. It keeps none of them alive. Not thread-safe.
class Shares {
 public:
  explicit Shares(Channel& channel) : channel_(channel) {}

  // Has the rank map the arena that `owner` keeps, unless it has. Pages that it `pins` outlast the arena, so
  // they stay in the ledger until it has been told to let go.
  void Add(const SharedArena& arena, const std::shared_ptr<const void>& owner, bool pins);
  // Has the rank unmap those that have been freed. It must be inside a call.
  void Prune();

 private:
  struct Mapped {
    std::weak_ptr<const void> arena;
    Grant pinned;
  };

  Channel& channel_;
  std::map<uint32_t, Mapped> mapped_;  // By number.
};

}  // namespace weightsync
