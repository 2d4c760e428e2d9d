#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "agent/transport/buffer_pool.h"
#include "agent/transport/gpu_context.h"
#include "agent/transport/link.h"
#include "common/interrupt.h"
#include "common/spec.h"

namespace weightsync::transport {

// What one sync's sessions and links share on a node. Thread-safe.
class SyncContext {
 public:
  // `trusted_fabric` is false if the agent has TLS, and nobody has said that weights may go without it.
  SyncContext(const Account& account, bool trusted_fabric)
      : account(account), trusted_fabric_(trusted_fabric) {}

  void SetSpec(const Spec& spec) {
    transport_ = spec.transport;
    timeout_ = spec.timeout;
  }
  // The transport that the spec names. Nothing under Auto.
  std::optional<pb::Transport> named() const;
  // See LinkOptions. It leaves most of the timeout for another transport.
  Duration patience() const { return std::min<Duration>(timeout_.load() / 6, std::chrono::seconds(30)); }
  // Fails with kPermissionDenied if weights that went by it would be less private than the control plane.
  absl::Status Permits(const Capabilities& capabilities) const;
  // Null if this build has none.
  Backend* Find(pb::Transport transport) const;

  const Account account;
  BufferPool outgoing{account, "batches to send", memory::Sharing::kWritable};
  BufferPool incoming{account, "batches that have come", memory::Sharing::kReadOnly};
  GpuContexts gpus;
  // Is raised when the sync ends on this node.
  Interrupt closing;
  // The fastest first. They are added before the context is shared.
  std::vector<std::unique_ptr<Backend>> backends;

 private:
  const bool trusted_fabric_;
  std::atomic<Spec::Transport> transport_ = Spec::Transport::kAuto;
  std::atomic<Duration> timeout_ = Duration(Spec().timeout);
};

// As the spec spells it.
const char* NameOf(pb::Transport transport);

}  // namespace weightsync::transport
