#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "agent/server/session.h"
#include "common/credentials.h"
#include "common/endpoint.h"

namespace weightsync::server {

// The Unix socket that ranks connect to. It replaces a dead agent's socket, and removes its own at the end.
absl::StatusOr<std::unique_ptr<Endpoint>> ServeRanks(const std::filesystem::path& path, mode_t mode,
                                                     const Reception& reception);

// The gRPC service that other agents and the operator call. Close the syncs before destroying it.
absl::StatusOr<std::unique_ptr<Endpoint>> ServePeers(const HostPort& listen, const Credentials& credentials,
                                                     Syncs& syncs);

}  // namespace weightsync::server
