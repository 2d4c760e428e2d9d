#pragma once

// `doctor`'s measurement of each transport to another agent. It belongs to no sync, and moves only zeros.

#include "agent/transport/agent_transport.h"

namespace weightsync::transport {

// What answers probes. Its memory, and its GPU, are held only while a doctor is connected. Thread-safe.
class ProbeService {
 public:
  // `open_gpu` may wait.
  using OpenGpu = std::function<absl::StatusOr<std::shared_ptr<Gpu>>(const Wait&)>;

  ProbeService(AgentTransport& transport, memory::Ledger& ledger, OpenGpu open_gpu)
      : transport_(transport), ledger_(ledger), open_gpu_(std::move(open_gpu)) {}

  Service Find();

 private:
  struct State;

  AgentTransport& transport_;
  memory::Ledger& ledger_;
  const OpenGpu open_gpu_;
  absl::Mutex mutex_;
  std::weak_ptr<State> state_ ABSL_GUARDED_BY(mutex_);
};

struct Measurement {
  int64_t bytes_per_second;
  std::string via;
  absl::Status degraded;
};

// Receives from the agent at `address` for about a second. NCCL needs `gpu`.
absl::StatusOr<Measurement> Measure(AgentTransport& transport, memory::Ledger& ledger,
                                    const std::string& address, pb::Transport by,
                                    const std::shared_ptr<Gpu>& gpu);

}  // namespace weightsync::transport
