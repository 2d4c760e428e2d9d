#pragma once

#include <cstdint>
#include <list>

#include "absl/status/status.h"

namespace weightsync::device {

inline constexpr int kExitWatchdog = 70;

// Covers one call into the driver or NCCL. Nothing can interrupt such a call, so if it outlasts the limit,
// the process ends and whatever runs the agent starts it again.
class Watchdog {
 public:
  static void SetLimit(int seconds);
  // Starts the thread that watches the calls, unless it is running.
  static absl::Status Start();

  explicit Watchdog(const char* call);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

 private:
  struct Entry {
    const char* call;
    int64_t began;
  };
  struct State;
  static State& state();

  std::list<Entry>::iterator entry_;
};

}  // namespace weightsync::device
