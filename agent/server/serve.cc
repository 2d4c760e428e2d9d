#include <malloc.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "agent/server/commands.h"
#include "agent/server/http_server.h"
#include "agent/server/peer_server.h"
#include "agent/server/rank_server.h"
#include "agent/server/syncs.h"
#include "agent/transport/grpc_transport.h"
#include "common/text.h"

namespace weightsync {
namespace {

// Call it before any thread starts. Returns the signals that end the agent, which are now blocked.
sigset_t PrepareProcess() {
  // Frames of about a megabyte come and go all the time. Mapping each afresh would cost more than
  // sending it, so they stay in a few heaps, which AwaitEnd trims.
  // NOLINTBEGIN(concurrency-mt-unsafe)
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  mallopt(M_ARENA_MAX, 4);
  // NOLINTEND(concurrency-mt-unsafe)

#ifndef __SANITIZE_ADDRESS__
  // Debian's Abseil otherwise updates a lock-order graph at every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#endif

  // Each client takes a socket and a window.
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  std::signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void AwaitEnd(const sigset_t& signals, int parent) {
  constexpr timespec kPoll{0, 100'000'000};
  constexpr int kPollsPerTrim = 50;
  for (int64_t polls = 1; sigtimedwait(&signals, nullptr, &kPoll) < 0; ++polls) {
    // PR_SET_PDEATHSIG would fire when the thread that started the agent ends, and not its process.
    if (parent != 0 && getppid() != parent) return;
    if (polls % kPollsPerTrim == 0) malloc_trim(0);
  }
}

absl::StatusOr<int64_t> MemoryLimit(const std::string& flag) {
  if (!flag.empty()) return ParseQuantity(flag);
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2;
}

}  // namespace

absl::Status Serve(const ServeOptions& options) {
  const sigset_t signals = PrepareProcess();
  // A parent that was killed cannot remove the folder that it made for the socket.
  const absl::Cleanup tidy = [&] {
    if (options.parent != 0 && getppid() != options.parent)
      rmdir(std::filesystem::path(options.socket).parent_path().c_str());
  };
  const absl::StatusOr<HostPort> listen = HostPort::Parse(options.listen);
  if (!listen.ok()) return Prefixed("--listen", listen.status());
  const absl::StatusOr<HostPort> metrics_listen = HostPort::Parse(options.metrics_listen);
  if (!metrics_listen.ok()) return Prefixed("--metrics-listen", metrics_listen.status());
  const absl::StatusOr<int64_t> limit = MemoryLimit(options.memory_limit);
  if (!limit.ok()) return Prefixed("--memory-limit", limit.status());
  const absl::StatusOr<std::unique_ptr<SavedState>> opened = SavedState::Open(options.state_dir);
  if (!opened.ok()) return opened.status();
  SavedState& state = **opened;

  const int threads = options.threads > 0 ? options.threads : UsableCpus();
  Ledger ledger(*limit);
  ThreadPool pool(threads);
  const std::unique_ptr<Transport> transport = CreateGrpcTransport();
  Syncs syncs({ledger, pool, CpuKernels(), *transport, state}, state);

  absl::StatusOr<std::unique_ptr<Endpoint>> peers;
  absl::StatusOr<std::unique_ptr<Endpoint>> http;
  absl::StatusOr<std::unique_ptr<Endpoint>> ranks;
  // The syncs end first, which ends every call that the servers would wait for.
  const absl::Cleanup close = [&] { syncs.Close(); };
  peers = ServePeers(*listen, syncs);
  RETURN_IF_ERROR(peers.status());
  if (const pb::Configuration saved = state.configuration(); !saved.node().empty())
    RETURN_IF_ERROR(syncs.Configure(saved));
  http = ServeHttp(
      *metrics_listen,
      [&] {
        Scrape scrape;
        syncs.Collect(scrape);
        return scrape.Text();
      },
      [&] { return syncs.ready(); });
  RETURN_IF_ERROR(http.status());
  ranks = ServeRanks(options.socket, syncs);
  RETURN_IF_ERROR(ranks.status());

  spdlog::info("serving with {} kernels on {}, and at most {} of host memory", CpuKernels().name(),
               Counted(threads, "thread"), HumanBytes(*limit));
  const nlohmann::json started = {{"address", (*peers)->address()},
                                  {"metrics", "http://" + (*http)->address() + "/metrics"}};
  std::cout << started << std::endl;
  AwaitEnd(signals, options.parent);
  return absl::OkStatus();
}

}  // namespace weightsync
