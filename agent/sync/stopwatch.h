#pragma once

#include <map>
#include <string>

#include "common/clock.h"

namespace weightsync {

// Divides a call's time among its stages.
class Stopwatch {
 public:
  // The time since the last lap went to `stage`.
  void Lap(const char* stage) {
    const Time now = Clock::now();
    seconds_[stage] += Seconds(now - std::exchange(last_, now));
  }

  const std::map<std::string, double>& seconds() const { return seconds_; }

 private:
  Time last_ = Clock::now();
  std::map<std::string, double> seconds_;
};

}  // namespace weightsync
