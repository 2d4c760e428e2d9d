#pragma once

#include <memory>
#include <string>
#include <vector>

#include "agent/transport/sync_context.h"

namespace weightsync::transport {

// `sync` owns the result.
std::unique_ptr<Backend> CreateRdmaBackend(SyncContext& sync);

// Sets what libfabric reads from the environment. Call it before the process starts a thread.
void PrepareFabricEnvironment();

// For `doctor`. It loads libfabric, so it may wait.
struct FabricFindings {
  absl::StatusOr<std::string> version;
  std::vector<std::string> providers;  // All that can read remote memory, each with its device.
  absl::StatusOr<std::string> rails;   // What `transport: RDMA` would take.
  absl::Status automatic;              // Why Auto would not take those.
};
FabricFindings ExamineFabric();

}  // namespace weightsync::transport
