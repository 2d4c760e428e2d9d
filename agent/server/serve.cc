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
#include "agent/server/peer_server.h"
#include "agent/server/rank_server.h"
#include "agent/server/syncs.h"
#include "agent/server/trial.h"
#include "agent/transport/grpc_transport.h"
#include "common/http_server.h"
#include "common/log.h"
#include "common/process.h"
#include "common/protocol.h"
#include "common/text.h"

namespace weightsync {
namespace {

// Frames of about a megabyte come and go all the time. Mapping each afresh would cost more than sending it,
// so they stay in the heap, which AwaitEnd trims.
void TuneHeap() {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  // NOLINTEND(concurrency-mt-unsafe)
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
  absl::StatusOr<std::unique_ptr<kube::ApiClient>> api =
      kube::ApiClient::InCluster(options.service_account_dir);
  if (!api.ok()) return api.status();
  return std::make_unique<TokenReviewer>(*std::move(api), options.node_name);
}

absl::StatusOr<int64_t> MemoryLimit(const std::string& flag) {
  if (!flag.empty()) return ParseQuantity(flag);
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
}

absl::StatusOr<GpuRegistry::Options> GpuOptions(const ServeOptions& options) {
  constexpr int64_t kLeastDeviceMemory = 64 << 20;
  const absl::StatusOr<int64_t> memory = ParseQuantity(options.device_memory_limit);
  if (!memory.ok()) return memory.status();
  if (*memory < kLeastDeviceMemory)
    return SpecError("it must be at least 64Mi. To use no GPU, pass --gpu off.");
  return GpuRegistry::Options{options.gpu != "off",
                              {*memory, options.nccl_links},
                              std::min(kLongestTrial, std::chrono::seconds(options.gpu_watchdog)),
                              options.self_test_results};
}

absl::Status ChooseKernels(const std::string& flag) {
  std::vector<std::string> names;
  for (const HostKernels* kernels : SupportedCpuKernels()) {
    if (flag.empty() || absl::EqualsIgnoreCase(flag, kernels->name()))
      return UseCpuKernels(*kernels), absl::OkStatus();
    names.push_back(kernels->name());
  }
  return SpecError("--simd or WEIGHTSYNC_SIMD: ", Quoted(flag),
                   " is not among this CPU's: ", absl::StrJoin(names, ", "), ".");
}

absl::StatusOr<Cgroup> FindCgroup(const std::string& flag) {
  if (flag.empty()) return Cgroup::Own();
  if (Cgroup cgroup({flag}); cgroup.Read()) return cgroup;
  return SpecError(flag, " has neither memory.current nor memory.usage_in_bytes.");
}

}  // namespace

absl::Status Serve(const ServeOptions& options) {
  PrepareServer();
  TuneHeap();
  // Whoever could write in the folders that it makes could replace its socket.
  umask(umask(0) | S_IWGRP | S_IWOTH);
  // A parent that was killed cannot remove the folder that it made for the socket.
  const absl::Cleanup tidy = [&] {
    if (options.parent != 0 && getppid() != options.parent)
      rmdir(std::filesystem::path(options.socket).parent_path().c_str());
  };
  const absl::StatusOr<HostPort> listen = PeerAddress(options);
  if (!listen.ok()) return Prefixed("--listen", listen.status());
  const absl::StatusOr<HostPort> metrics_listen = HostPort::Parse(options.metrics_listen);
  if (!metrics_listen.ok()) return Prefixed("--metrics-listen", metrics_listen.status());
  const absl::StatusOr<int64_t> limit = MemoryLimit(options.memory_limit);
  if (!limit.ok()) return Prefixed("--memory-limit", limit.status());
  const absl::StatusOr<GpuRegistry::Options> gpu_options = GpuOptions(options);
  if (!gpu_options.ok()) return Prefixed("--device-memory-limit", gpu_options.status());
  const absl::StatusOr<Cgroup> cgroup = FindCgroup(options.cgroup_dir);
  if (!cgroup.ok()) return Prefixed("--cgroup-dir", cgroup.status());
  const absl::StatusOr<mode_t> socket_mode = SocketMode(options.socket_mode);
  if (!socket_mode.ok()) return Prefixed("--socket-mode", socket_mode.status());
  const absl::StatusOr<int64_t> link_rate = options.link_rate.empty() ? 0 : ParseQuantity(options.link_rate);
  if (!link_rate.ok()) return Prefixed("--link-rate", link_rate.status());
  RETURN_IF_ERROR(ChooseKernels(options.simd));
  const absl::StatusOr<Credentials> credentials = options.tls_dir.empty() && !options.plaintext
                                                      ? Credentials::OwnerOnly()
                                                      : Credentials::Load(options.tls_dir, kAgentIdentity);
  if (!credentials.ok()) return credentials.status();
  const absl::StatusOr<std::unique_ptr<TokenReviewer>> reviewer = Reviewer(options);
  if (!reviewer.ok()) return Prefixed("--node-name", reviewer.status());
  const absl::StatusOr<std::unique_ptr<SavedState>> opened = SavedState::Open(options.state_dir);
  if (!opened.ok()) return opened.status();
  SavedState& state = **opened;

  const int threads = options.threads > 0 ? options.threads : UsableCpus();
  Ledger ledger(*limit, *cgroup);
  GpuRegistry gpus(*gpu_options);
  ThreadPool pool(threads);
  const std::unique_ptr<Transport> transport = CreateGrpcTransport(*credentials);
  const bool trusted_fabric = options.trusted_fabric || !credentials->secure();
  Syncs syncs({ledger, pool, CpuKernels(), *transport, state, gpus, *link_rate, trusted_fabric}, state);
  Counters counters;
  for (const char* reason : {"token", "role"}) counters.Count(kRefusedRanks, {{"reason", reason}}, 0);

  absl::StatusOr<std::unique_ptr<Endpoint>> peers;
  absl::StatusOr<std::unique_ptr<Endpoint>> http;
  absl::StatusOr<std::unique_ptr<Endpoint>> ranks;
  // The syncs end first, which ends every call that the servers would wait for.
  const absl::Cleanup close = [&] { syncs.Close(); };
  peers = ServePeers(*listen, *credentials, syncs);
  RETURN_IF_ERROR(peers.status());
  const pb::Configuration saved = state.configuration();
  if (!saved.node().empty()) RETURN_IF_ERROR(syncs.Configure(saved));
  // A new pod has a new address, which its peers learn only from the operator. A rollout must wait for that.
  const bool moved = !options.node_name.empty() && saved.node() != (*peers)->address();
  http = ServeHttp(
      *metrics_listen,
      [&] {
        Scrape scrape;
        syncs.Collect(scrape);
        gpus.Collect(scrape);
        counters.Collect({}, scrape);
        credentials->Collect(scrape);
        CollectCgroup(*cgroup, scrape);
        return scrape.Text();
      },
      [&syncs, outdated = moved ? saved.generation() : 0] { return syncs.generation() > outdated; },
      credentials->owner_only() && metrics_listen->loopback());
  RETURN_IF_ERROR(http.status());
  ranks = ServeRanks(options.socket, *socket_mode, {syncs, reviewer->get(), counters});
  RETURN_IF_ERROR(ranks.status());

  Log(Level::kInfo, "serving",
      {{"release", kRelease},
       {"kernels", CpuKernels().name()},
       {"threads", absl::StrCat(threads)},
       {"memory_limit", HumanBytes(ledger.Limit(""))}});
  const nlohmann::json started = {{"address", (*peers)->address()},
                                  {"metrics", "http://" + (*http)->address() + "/metrics"}};
  std::cout << started << std::endl;
  AwaitEnd(options.parent);
  return absl::OkStatus();
}

}  // namespace weightsync
