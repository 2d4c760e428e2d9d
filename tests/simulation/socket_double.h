#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "agent/executor/executor.h"
#include "tests/simulation/scheduler.h"
#include "tests/simulation/window_double.h"
#include "window.pb.h"

namespace weightsync::simulation {

// The Unix socket between a rank and its agent. The real Channel has the agent's end: its system calls on
// `descriptor` come here.
class SocketDouble {
 public:
  SocketDouble();
  ~SocketDouble();
  SocketDouble(const SocketDouble&) = delete;
  SocketDouble& operator=(const SocketDouble&) = delete;

  int descriptor() const { return descriptor_; }
  // What has been sent can still be read.
  void Shutdown(bool both_ways = true);

  // The rank's end.
  void Send(const pb::ToAgent& message);
  // This and Receive deal with Share and Unshare themselves.
  bool AwaitMessage(Time deadline);
  // Nothing at the deadline, or once the agent has hung up.
  std::optional<pb::ToRank> Receive(Time deadline);
  bool hung_up() const { return to_rank_closed_; }
  // All that has arrived with a descriptor and is still shared, by its number in lists.
  const std::unordered_map<uint32_t, executor::Memory>& memories() const { return memories_; }

  // The agent's end.
  bool AwaitBytes(Time deadline);
  bool closed_to_agent() const { return to_agent_closed_; }
  size_t Read(void* buffer, size_t bytes);
  // Takes one whole message, and maybe the descriptor of a window or an arena.
  bool Write(std::string_view bytes, std::optional<int> file);

 private:
  void Unmap(uint32_t memory);

  const int descriptor_;
  std::string to_agent_;
  std::deque<pb::ToRank> to_rank_;
  bool to_agent_closed_ = false;
  bool to_rank_closed_ = false;
  std::shared_ptr<Slots> window_;
  std::unordered_map<uint32_t, executor::Memory> memories_;
  Signal for_agent_;
  Signal for_rank_;
};

}  // namespace weightsync::simulation
