#pragma once

#include <memory>
#include <set>

#include "agent/window/pump.h"

namespace weightsync::fuzz {

// A real Pump, watched from the rank's end of its socket. It must take an answer to each request that
// arrives there, and no other. Nothing here waits for the rank, so a run depends only on its input.
class PumpRig {
 public:
  PumpRig(const std::shared_ptr<window::Channel>& channel, int rank_socket);

  // Asks for a hook, and for reads of the layout's first shards in all the free slots.
  void BeginCall(const Layout& layout);
  bool Acknowledge(const pb::Ack& ack);
  void Shut();

 private:
  void ReadRequests();

  const int rank_socket_;
  const std::shared_ptr<window::Pump> pump_;
  Interrupt never_;
  std::optional<Pass> pass_;
  std::set<uint32_t> asked_slots_;
  bool asked_hook_ = false;
  // The slots of the present pass, until it fails; and how many of them the pool has read.
  std::set<uint32_t> live_slots_;
  int reads_ = 0;
};

}  // namespace weightsync::fuzz
