#pragma once

#include <memory>

#include "agent/transport/sync_context.h"

namespace weightsync::transport {

// `sync` owns the result.
std::unique_ptr<Backend> CreateNcclBackend(SyncContext& sync);

}  // namespace weightsync::transport
