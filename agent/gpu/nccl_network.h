#pragma once

#include <string>

#include "absl/status/status.h"

// Which network NCCL takes between nodes. If it cannot use verbs it takes sockets, and says so only in its
// log.
namespace weightsync::gpu {

// NCCL's name for the network, from its log at the level INFO. Empty if the log has none.
std::string NcclNetworkIn(const std::string& log);

// "verbs", "sockets", or the name of a plugin.
std::string NetworkInWords(const std::string& network);

// Fails if that network is sockets, and `rdma_devices` lists any device.
absl::Status CheckNcclSpeed(const std::string& network,
                            const std::string& rdma_devices = "/sys/class/infiniband");

}  // namespace weightsync::gpu
