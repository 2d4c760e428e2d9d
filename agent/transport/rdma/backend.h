#pragma once

#include "agent/transport/rdma/devices.h"
#include "agent/transport/sync_context.h"

namespace weightsync::transport::rdma {

// CreateRdmaBackend, with the choice of devices left to the caller.
std::unique_ptr<Backend> CreateBackend(SyncContext& sync, DeviceFinder find);

}  // namespace weightsync::transport::rdma
