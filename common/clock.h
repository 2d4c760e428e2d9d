#pragma once

#include <chrono>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace weightsync {

// Monotonic, so that setting the machine's time moves no deadline.
using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline double Seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }
inline std::string ToString(Duration duration) { return absl::FormatDuration(absl::FromChrono(duration)); }

// Whether `ready` held by `deadline`. It may read only state that `mutex` guards.
template <typename Predicate>
bool AwaitUntil(absl::Mutex& mutex, Time deadline, const Predicate& ready) ABSL_SHARED_LOCKS_REQUIRED(mutex) {
  return mutex.AwaitWithTimeout(absl::Condition(&ready), absl::FromChrono(deadline - Clock::now()));
}

// For a wait on this process's own threads, whose work is bounded.
template <typename Predicate>
void Await(absl::Mutex& mutex, const Predicate& ready) ABSL_SHARED_LOCKS_REQUIRED(mutex) {
  mutex.Await(absl::Condition(&ready));
}

}  // namespace weightsync
