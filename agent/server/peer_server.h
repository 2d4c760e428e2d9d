#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "agent/server/endpoint.h"

namespace weightsync {

class Syncs;

// The gRPC service that other agents and `configure` call. Close the syncs before destroying it.
absl::StatusOr<std::unique_ptr<Endpoint>> ServePeers(const HostPort& listen, Syncs& syncs);

}  // namespace weightsync
