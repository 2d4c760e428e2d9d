#pragma once

#include <algorithm>
#include <thread>

#include "absl/status/statusor.h"
#include "common/clock.h"

namespace weightsync {

// Asks until the answer is true or an error, and gives false at the deadline. The driver's own waits have no
// deadline. Most work takes microseconds, so it spins before it sleeps.
template <typename Question>
absl::StatusOr<bool> PollUntil(Time deadline, const Question& done) {
  constexpr std::chrono::microseconds kSpin(500);
  constexpr std::chrono::milliseconds kLongestNap(5);
  for (const Time start = Clock::now();;) {
    const Time now = Clock::now();
    if (absl::StatusOr<bool> answer = done(); !answer.ok() || *answer || now >= deadline) return answer;
    if (now - start < kSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Duration>((now - start) / 16, kLongestNap));
    }
  }
}

}  // namespace weightsync
