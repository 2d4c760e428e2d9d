#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "agent/server/session.h"
#include "common/endpoint.h"

namespace weightsync {

// The Unix socket that ranks connect to. It replaces a dead agent's socket, and removes its own at the end.
absl::StatusOr<std::unique_ptr<Endpoint>> ServeRanks(const std::filesystem::path& path, mode_t mode,
                                                     const Reception& reception);

}  // namespace weightsync
