#include "agent/device/watchdog.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace weightsync {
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
};

Watchdog::State& Watchdog::state() {
  static State* const state = [] {
    auto* made = new State;  // Never destroyed: its thread outlives main.
    std::thread(&State::Watch, made).detach();
    return made;
  }();
  return *state;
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

}  // namespace weightsync
