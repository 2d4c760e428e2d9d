#include "common/process.h"

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "absl/synchronization/mutex.h"

namespace weightsync {
namespace {

sigset_t EndingSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

}  // namespace

int ExitCode(const absl::Status& status) {
  if (status.ok()) return 0;
  std::cerr << status.message() << "\n";
  return absl::IsInvalidArgument(status) ? kExitBadInput : 1;
}

void PrepareServer() {
  // By default threads get heaps of their own, and malloc_trim gives back the free top of only the first.
  mallopt(M_ARENA_MAX, 1);  // NOLINT(concurrency-mt-unsafe)

  // Between calls nothing else drives a channel that is reconnecting, and at the default of five seconds for
  // each step, a TLS handshake takes twenty.
  setenv("GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS", "100", 0);  // NOLINT(concurrency-mt-unsafe)

#ifndef __SANITIZE_ADDRESS__
  // Debian's Abseil otherwise updates a lock-order graph at every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#endif

  // Each client or peer takes a descriptor or two.
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  std::signal(SIGPIPE, SIG_IGN);
  const sigset_t signals = EndingSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void AwaitEnd(int parent, const std::function<void()>& chore) {
  constexpr timespec kPoll{0, 100'000'000};
  constexpr int kPollsPerTrim = 50;
  const sigset_t signals = EndingSignals();
  for (int64_t polls = 1; sigtimedwait(&signals, nullptr, &kPoll) < 0; ++polls) {
    // PR_SET_PDEATHSIG would fire when the thread that started this process ends, and not its process.
    if (parent != 0 && getppid() != parent) return;
    if (chore) chore();
    if (polls % kPollsPerTrim == 0) malloc_trim(0);
  }
}

}  // namespace weightsync
