#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "agent/server/session.h"
#include "agent/transport/probe.h"
#include "common/credentials.h"
#include "common/endpoint.h"

namespace weightsync::server {

// The Unix socket that ranks connect to. It replaces a dead agent's socket, and removes its own at the end.
absl::StatusOr<std::unique_ptr<Endpoint>> ServeRanks(const std::filesystem::path& path, mode_t mode,
                                                     const Reception& reception);

// The port that other agents and the operator call. Close the syncs before destroying it.
absl::StatusOr<std::unique_ptr<Endpoint>> ServePeers(const HostPort& listen, const Credentials& credentials,
                                                     transport::AgentTransport& transport, Syncs& syncs,
                                                     transport::ProbeService& probes);

}  // namespace weightsync::server
