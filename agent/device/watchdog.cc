#include "agent/device/watchdog.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "common/thread.h"

namespace weightsync::device {
namespace {

constexpr int kTicksPerSecond = 4;
std::atomic<int> watchdog_seconds = 180;

}  // namespace

// Time is counted in this thread's ticks, so a process that was stopped for a while is not taken for hung.
struct Watchdog::State {
  [[noreturn]] void Watch() {
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kTicksPerSecond));
      const std::lock_guard lock(mutex);
      ++ticks;
      if (calls.empty() || ticks - calls.front().began <= int64_t{watchdog_seconds} * kTicksPerSecond)
        continue;
      std::fprintf(stderr, "weightsync-agent: %s has not returned for %d s, so the agent ends.\n",
                   calls.front().call, watchdog_seconds.load());
      std::_Exit(kExitWatchdog);
    }
  }

  std::mutex mutex;
  std::list<Entry> calls;  // Oldest first.
  int64_t ticks = 0;
  std::jthread thread;
};

Watchdog::State& Watchdog::state() {
  static State* const state = new State;  // Never destroyed: its thread outlives main.
  return *state;
}

// It does not use the agent's Timer, whose tasks may wait for a lock that the hung call holds.
absl::Status Watchdog::Start() {
  const std::lock_guard lock(state().mutex);
  if (state().thread.joinable()) return absl::OkStatus();
  ASSIGN_OR_RETURN(state().thread, StartThread("the GPU's watchdog", [] { state().Watch(); }));
  return absl::OkStatus();
}

void Watchdog::SetLimit(int seconds) { watchdog_seconds = seconds; }

Watchdog::Watchdog(const char* call) {
  const std::lock_guard lock(state().mutex);
  entry_ = state().calls.insert(state().calls.end(), {call, state().ticks});
}

Watchdog::~Watchdog() {
  const std::lock_guard lock(state().mutex);
  state().calls.erase(entry_);
}

}  // namespace weightsync::device
