#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "agent/server/endpoint.h"

namespace weightsync {

class Syncs;

// The Unix socket that ranks connect to. It replaces a dead agent's socket, and removes its own at the end.
absl::StatusOr<std::unique_ptr<Endpoint>> ServeRanks(const std::filesystem::path& path, const Syncs& syncs);

}  // namespace weightsync
