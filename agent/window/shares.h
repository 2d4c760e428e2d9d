#pragma once

#include <map>
#include <memory>

#include "agent/memory/arena.h"
#include "agent/window/channel.h"

namespace weightsync::window {

// The arenas that one rank has mapped. It keeps none of them alive. Not thread-safe.
class Shares {
 public:
  explicit Shares(Channel& channel) : channel_(channel) {}

  // Tells the rank to map the arena that `owner` keeps alive, unless it already has. If the rank `pins` the
  // pages, they outlive the arena, so they stay in the ledger until it is told to unmap them.
  void Add(const memory::SharedArena& arena, const std::shared_ptr<const void>& owner, bool pins);
  // Tells the rank to unmap the arenas that have been freed. The rank must be inside a call.
  void Prune();

 private:
  struct Mapped {
    std::weak_ptr<const void> arena;
    Grant pinned;
  };

  Channel& channel_;
  std::map<uint32_t, Mapped> mapped_;  // By number.
};

}  // namespace weightsync::window
