#include "agent/transport/sync_context.h"

#include "common/status.h"

namespace weightsync::transport {

const char* NameOf(pb::Transport transport) {
  return transport == pb::NCCL ? "NCCL" : transport == pb::RDMA ? "RDMA" : "Host";
}

std::optional<pb::Transport> SyncContext::named() const {
  switch (transport_.load()) {
    case Spec::Transport::kNccl:
      return pb::NCCL;
    case Spec::Transport::kRdma:
      return pb::RDMA;
    case Spec::Transport::kHost:
      return pb::HOST;
    case Spec::Transport::kAuto:
      break;
  }
  return std::nullopt;
}

absl::Status SyncContext::Permits(const Capabilities& capabilities) const {
  if (capabilities.encrypts || trusted_fabric_ || named() == capabilities.transport) return absl::OkStatus();
  const char* const name = NameOf(capabilities.transport);
  return absl::PermissionDeniedError(absl::StrCat(
      name, " does not encrypt, so with TLS it takes --trusted-fabric on both agents (the chart's ",
      "agent.trustedFabric), or spec.transfer.transport: ", name, "."));
}

Backend* SyncContext::Find(pb::Transport transport) const {
  for (const std::unique_ptr<Backend>& backend : backends) {
    if (backend->capabilities().transport == transport) return backend.get();
  }
  return nullptr;
}

}  // namespace weightsync::transport
