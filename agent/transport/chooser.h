#pragma once

#include <functional>
#include <memory>
#include <string>

#include "agent/transport/gpu_context.h"
#include "common/spec.h"

namespace weightsync::transport {

// What one sync's choosers on a node share. It outlives them.
struct ChooserContext {
  std::string sync;
  GpuContexts& gpus;
  std::function<std::shared_ptr<const Spec>()> spec;
  // Whether weights may leave TLS, or there is none to leave.
  std::function<bool()> allows_nccl;
  // Is raised when spec.transfer.transport next changes.
  std::function<std::shared_ptr<Interrupt>()> rerouting;
  // Is told why an agent's bytes take the host transport in place of NCCL, and OK once they no longer do.
  std::function<void(const std::string& address, const absl::Status& cause)> note;
};

// The agent at `address`, over NCCL or the host transport as spec.transfer.transport says. Under Auto, a
// fetch that NCCL fails goes on over the host from where it was.
std::shared_ptr<Peer> CreateChooser(const ChooserContext& context, const std::string& address,
                                    std::shared_ptr<Remote> remote);

}  // namespace weightsync::transport
