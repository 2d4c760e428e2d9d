#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "agent/transport/agent_transport.h"
#include "common/kube/api_client.h"

namespace weightsync::server {

struct ServeOptions {
  std::string socket = "/run/weightsync/agent.sock";
  std::string listen = "127.0.0.1:7410";
  std::string metrics_listen = "127.0.0.1:7411";
  std::string socket_mode = "0600";
  std::string tls_dir;
  bool plaintext = false;
  bool trusted_fabric = false;
  std::vector<std::string> interfaces;
  int tcp_connections = 4;
  std::string node_name;
  std::string service_account_dir = kube::kServiceAccountDir;
  std::string state_dir;
  std::string memory_limit;
  std::string cgroup_dir;
  std::string node_allocatable;
  std::string meminfo = "/proc/meminfo";
  std::string gpu = "auto";
  std::string device_memory_limit = "1Gi";
  int nccl_links = 32;
  int gpu_watchdog = 180;
  std::string self_test_results;
  int threads = 0;
  std::string simd;
  std::string link_rate;
  int parent = 0;
};

// These two are for `doctor` too.
absl::StatusOr<transport::AgentTransport::Options> TransportOptions(const ServeOptions& options);
absl::StatusOr<std::shared_ptr<Gpu>> OpenFirstGpu(gpu::Gpus& gpus, const Wait& wait);

// Runs the agent until SIGTERM or SIGINT, or until its parent has gone.
absl::Status Serve(const ServeOptions& options);

struct ConfigureOptions {
  std::vector<std::string> agents;
  std::string file = "-";
  std::string tls_dir;
  bool merge = false;
  std::vector<std::string> remove;
  uint64_t generation = 0;
};

// Sends the agents a JSON object of specs by sync name. The first agent coordinates those that are new.
absl::Status Configure(const ConfigureOptions& options);

// Writes the agents' serialized Overview to standard output. An agent that does not answer is no failure.
absl::Status PrintOverview(const ConfigureOptions& options);

// Plans the model that standard input describes. The client's commands/plan/traffic.py has the formats.
absl::Status DryRun();

// Prints what this machine has, and what each GPU makes of the self-test. With a `peer`, it measures each
// transport from that agent. It fails if a GPU fails a check, or the peer cannot be reached.
absl::Status Doctor(const ServeOptions& options, const std::string& peer, bool json);

}  // namespace weightsync::server
