#include "agent/gpu/nccl_network.h"

#include <filesystem>
#include <string_view>

#include "common/status.h"

namespace weightsync::gpu {

constexpr std::string_view kSocketNetwork = "Socket";

std::string NcclNetworkIn(const std::string& log) {
  constexpr std::string_view kMark = "NCCL INFO Using network ";
  const size_t mark = log.find(kMark);
  if (mark == std::string::npos) return "";
  const size_t begin = mark + kMark.size();
  return log.substr(begin, log.find('\n', begin) - begin);
}

std::string NetworkInWords(const std::string& network) {
  if (network.empty()) return "an unknown network";
  if (network == kSocketNetwork) return "sockets";
  return network == "IB" ? "verbs" : "the plugin " + network;
}

absl::Status CheckNcclSpeed(const std::string& network, const std::string& rdma_devices) {
  if (network != kSocketNetwork) return absl::OkStatus();
  std::error_code absent;
  const std::filesystem::directory_iterator device(rdma_devices, absent);
  if (device == std::filesystem::directory_iterator()) return absl::OkStatus();
  return Unavailable("NCCL uses sockets, although the node has the RDMA device ",
                     device->path().filename().string(),
                     ". Give the agent /dev/infiniband and libibverbs with its providers, and check "
                     "NCCL_IB_DISABLE and NCCL_IB_HCA.");
}

}  // namespace weightsync::gpu
