#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/credentials.h"
#include "common/endpoint.h"

namespace weightsync {

class Syncs;

// The gRPC service that other agents and the operator call. Close the syncs before destroying it.
absl::StatusOr<std::unique_ptr<Endpoint>> ServePeers(const HostPort& listen, const Credentials& credentials,
                                                     Syncs& syncs);

}  // namespace weightsync
