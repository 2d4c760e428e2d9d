#pragma once

// Which of libfabric's devices carry a sync's bytes, and which of a peer's each one reads from.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "agent/transport/rdma/libfabric.h"

namespace weightsync::transport::rdma {

// An AWS p5 has this many.
inline constexpr int kMostRails = 32;

struct Device {
  std::string provider() const { return info->fabric_attr->prov_name; }

  const Libfabric* fabric;
  std::shared_ptr<fi_info> info;
  std::string name;
  std::string subnet;  // Opaque, and empty unless it has an IP address.
  // It was chosen for the agent's own address, so a session at another address needs another.
  bool follows_host = false;
};

// One entry for each device of libfabric's first provider, and at least one. A provider that runs on sockets
// gets only `local_host`, unless its own settings name an interface. It may load the library.
absl::StatusOr<std::vector<Device>> FindDevices(const std::string& local_host);
using DeviceFinder = std::function<absl::StatusOr<std::vector<Device>>(const std::string& local_host)>;

// Such as "verbs;ofi_rxm on mlx5_0, mlx5_1".
std::string Describe(const std::string& provider, const std::vector<std::string>& devices);

// Fails with kNotFound unless the node has RDMA hardware, or FI_PROVIDER is set. It loads nothing.
absl::Status CheckHardware();
// Fails if the provider only imitates RDMA, more slowly than TCP, and FI_PROVIDER does not name it.
absl::Status CheckSuitsAuto(const std::string& provider);

struct RailPair {
  bool operator==(const RailPair&) const = default;

  int receiver;
  int sender;
};
// Pairs rails, given their subnets: within a subnet that both ends have, and the rest among themselves. Where
// one end has fewer, its rails are used again in order.
std::vector<RailPair> PairRails(const std::vector<std::string>& receiver,
                                const std::vector<std::string>& sender);

}  // namespace weightsync::transport::rdma
