#include <malloc.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "agent/server/commands.h"
#include "agent/server/gpu_registry.h"
#include "agent/server/listeners.h"
#include "agent/server/self_test.h"
#include "agent/server/syncs.h"
#include "common/http_server.h"
#include "common/log.h"
#include "common/process.h"
#include "common/protocol.h"
#include "common/text.h"
#include "common/timer.h"

namespace weightsync::server {
namespace {

// Frames of about a megabyte come and go all the time. Mapping each afresh would cost more than sending it,
// so they stay in the heap, which AwaitEnd trims.
void TuneHeap() {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  // NOLINTEND(concurrency-mt-unsafe)
}

// Puts the name of the flag in front of an error.
template <typename T>
absl::StatusOr<T> ForFlag(const char* flag, absl::StatusOr<T> value) {
  if (!value.ok()) return Prefixed(flag, value.status());
  return value;
}

absl::StatusOr<HostPort> PeerAddress(const ServeOptions& options) {
  absl::StatusOr<HostPort> listen = HostPort::Parse(options.listen);
  if (!listen.ok() || listen->loopback() || !options.tls_dir.empty() || options.plaintext) return listen;
  return SpecError("whoever reaches ", options.listen, " could read the weights and configure the agent. ",
                   "Pass --tls-dir or, on a network that you trust, --plaintext.");
}

absl::StatusOr<mode_t> SocketMode(const std::string& flag) {
  mode_t mode = 0;
  const auto [end, error] = std::from_chars(flag.data(), flag.data() + flag.size(), mode, 8);
  if (error == std::errc() && end == flag.data() + flag.size() && mode <= 0777) return mode;
  return SpecError(Quoted(flag), " is not an octal mode, such as 0660.");
}

// Null outside Kubernetes.
absl::StatusOr<std::unique_ptr<TokenReviewer>> Reviewer(const ServeOptions& options) {
  if (options.node_name.empty()) return std::unique_ptr<TokenReviewer>();
  ASSIGN_OR_RETURN(auto api, kube::ApiClient::InCluster(options.service_account_dir));
  return std::make_unique<TokenReviewer>(std::move(api), options.node_name);
}

absl::StatusOr<int64_t> MemoryLimit(const std::string& flag) {
  if (!flag.empty()) return ParseQuantity(flag);
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
}

absl::StatusOr<GpuRegistry::Options> GpuOptions(const ServeOptions& options) {
  constexpr int64_t kLeastDeviceMemory = 64 << 20;
  ASSIGN_OR_RETURN(const int64_t memory, ParseQuantity(options.device_memory_limit));
  if (memory < kLeastDeviceMemory)
    return SpecError("it must be at least 64Mi. To use no GPU, pass --gpu off.");
  return GpuRegistry::Options{options.gpu != "off",
                              {memory, options.nccl_links},
                              std::min(kSelfTestTimeout, std::chrono::seconds(options.gpu_watchdog)),
                              options.self_test_results};
}

absl::Status ChooseKernels(const std::string& flag) {
  std::vector<std::string> names;
  for (const HostKernels* kernels : kernels::SupportedCpuKernels()) {
    if (flag.empty() || absl::EqualsIgnoreCase(flag, kernels->name()))
      return kernels::UseCpuKernels(*kernels), absl::OkStatus();
    names.push_back(kernels->name());
  }
  return SpecError("--simd or WEIGHTSYNC_SIMD: ", Quoted(flag),
                   " is not among this CPU's: ", absl::StrJoin(names, ", "), ".");
}

absl::StatusOr<memory::Cgroup> FindCgroup(const std::string& flag) {
  if (flag.empty()) return memory::Cgroup::Own();
  if (memory::Cgroup cgroup({flag}); cgroup.Read()) return cgroup;
  return SpecError(flag, " has neither memory.current nor memory.usage_in_bytes.");
}

absl::StatusOr<memory::Machine> FindMachine(const ServeOptions& options) {
  if (options.node_allocatable.empty()) return memory::Machine(options.meminfo, std::nullopt);
  ASSIGN_OR_RETURN(const int64_t allocatable, ParseQuantity(options.node_allocatable));
  return memory::Machine(options.meminfo, allocatable);
}

}  // namespace

absl::StatusOr<transport::AgentTransport::Options> TransportOptions(const ServeOptions& options) {
  // Each can copy a few gigabytes a second.
  constexpr int kMostSocketThreads = 32;
  ASSIGN_OR_RETURN(const Credentials credentials, options.tls_dir.empty() && !options.plaintext
                                                      ? Credentials::OwnerOnly()
                                                      : Credentials::Load(options.tls_dir, kAgentIdentity));
  ASSIGN_OR_RETURN(const auto interfaces,
                   ForFlag("--interfaces", transport::ChooseInterfaces(options.interfaces)));
  for (const transport::Interface& each : interfaces) {
    if (credentials.owner_only() && !HostPort{each.address}.loopback())
      return SpecError("--interfaces: ", each.name,
                       " is not loopback. Pass --tls-dir or, on a network that you trust, --plaintext.");
  }
  const int threads = std::min(options.threads > 0 ? options.threads : UsableCpus(), kMostSocketThreads);
  return transport::AgentTransport::Options{credentials, threads, interfaces, options.tcp_connections};
}

absl::StatusOr<std::shared_ptr<Gpu>> OpenFirstGpu(gpu::Gpus& gpus, const Wait& wait) {
  ASSIGN_OR_RETURN(const std::vector<device::DeviceInfo> devices, device::ListDevices());
  if (devices.empty()) return Unavailable("there is no GPU.");
  const std::shared_ptr<const gpu::Gpus::Opening> opening = gpus.Open(devices.front().uuid);
  while (opening->wait_for(transport::kHeartbeat) != std::future_status::ready) {
    RETURN_IF_ERROR(wait.interrupt.status());
    if (Clock::now() >= wait.deadline) return Timeout("the GPU's self-test has not ended.");
  }
  return opening->get();
}

absl::Status Serve(const ServeOptions& options) {
  PrepareServer();
  TuneHeap();
  // Anyone who could write in the agent's folders could replace its socket.
  umask(umask(0) | S_IWGRP | S_IWOTH);
  // A parent that was killed cannot remove the folder that it made for the socket.
  const absl::Cleanup tidy = [&] {
    if (options.parent != 0 && getppid() != options.parent)
      rmdir(std::filesystem::path(options.socket).parent_path().c_str());
  };
  ASSIGN_OR_RETURN(const HostPort listen, ForFlag("--listen", PeerAddress(options)));
  ASSIGN_OR_RETURN(const HostPort metrics_listen,
                   ForFlag("--metrics-listen", HostPort::Parse(options.metrics_listen)));
  ASSIGN_OR_RETURN(const int64_t limit, ForFlag("--memory-limit", MemoryLimit(options.memory_limit)));
  ASSIGN_OR_RETURN(const auto gpu_options, ForFlag("--device-memory-limit", GpuOptions(options)));
  ASSIGN_OR_RETURN(const memory::Cgroup cgroup, ForFlag("--cgroup-dir", FindCgroup(options.cgroup_dir)));
  ASSIGN_OR_RETURN(const memory::Machine machine, ForFlag("--node-allocatable", FindMachine(options)));
  ASSIGN_OR_RETURN(const mode_t socket_mode, ForFlag("--socket-mode", SocketMode(options.socket_mode)));
  ASSIGN_OR_RETURN(const int64_t link_rate,
                   ForFlag("--link-rate", options.link_rate.empty() ? 0 : ParseQuantity(options.link_rate)));
  RETURN_IF_ERROR(ChooseKernels(options.simd));
  ASSIGN_OR_RETURN(const transport::AgentTransport::Options network, TransportOptions(options));
  const Credentials& credentials = network.credentials;
  ASSIGN_OR_RETURN(const auto reviewer, ForFlag("--node-name", Reviewer(options)));
  ASSIGN_OR_RETURN(const std::unique_ptr<SavedState> state, SavedState::Open(options.state_dir));

  const int threads = options.threads > 0 ? options.threads : UsableCpus();
  // Never destroyed: a link's thread may still give memory back while the process ends.
  static memory::Ledger& ledger = *new memory::Ledger(limit, cgroup, machine);
  GpuRegistry gpus(gpu_options);
  ThreadPool pool(threads);
  Timer timer;
  ASSIGN_OR_RETURN(const auto transport, transport::AgentTransport::Start(network));
  transport::ProbeService probes(*transport, ledger, std::bind_front(OpenFirstGpu, std::ref(gpus)));
  const bool trusted_fabric = options.trusted_fabric || !credentials.secure();
  Syncs syncs(
      {ledger, pool, timer, kernels::CpuKernels(), *transport, *state, gpus, link_rate, trusted_fabric},
      *state);
  Counters counters;
  for (const char* reason : {"token", "role"}) counters.Count(kRefusedRanks, {{"reason", reason}}, 0);

  std::unique_ptr<Endpoint> peers;
  std::unique_ptr<Endpoint> http;
  std::unique_ptr<Endpoint> ranks;
  // The syncs end first, which ends every call that the servers would wait for.
  const absl::Cleanup close = [&] { syncs.Close(); };
  ASSIGN_OR_RETURN(peers, ServePeers(listen, credentials, *transport, syncs, probes));
  const pb::Configuration saved = state->configuration();
  if (!saved.node().empty()) RETURN_IF_ERROR(syncs.Configure(saved));
  // A new pod has a new address, which its peers learn only from the operator. A rollout must wait for that.
  const bool moved = !options.node_name.empty() && HostPortOf(saved.node()) != peers->address();
  const auto metrics = [&] {
    Scrape scrape;
    syncs.Collect(scrape);
    gpus.Collect(scrape);
    counters.Collect({}, scrape);
    credentials.Collect(scrape);
    node::CollectCgroup(cgroup, scrape);
    return scrape.Text();
  };
  const auto ready = [&syncs, outdated = moved ? saved.generation() : 0] {
    return syncs.generation() > outdated;
  };
  ASSIGN_OR_RETURN(
      http, ServeHttp(metrics_listen, metrics, ready, credentials.owner_only() && metrics_listen.loopback()));
  ASSIGN_OR_RETURN(ranks, ServeRanks(options.socket, socket_mode, {syncs, reviewer.get(), counters}));

  Log(Level::kInfo, "serving",
      {{"release", kRelease},
       {"kernels", kernels::CpuKernels().name()},
       {"threads", absl::StrCat(threads)},
       {"memory_limit", HumanBytes(ledger.Limit(""))}});
  const nlohmann::json started = {{"address", peers->address()},
                                  {"metrics", "http://" + http->address() + "/metrics"}};
  std::cout << started << std::endl;
  AwaitEnd(options.parent, [&] { ledger.YieldToNeighbours(); });
  return absl::OkStatus();
}

}  // namespace weightsync::server
