#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "common/clock.h"

namespace weightsync {

// Divides a call's time among its stages.
class Stopwatch {
 public:
  // Each has its stage, its beginning and its end.
  using Laps = std::vector<std::tuple<const char*, Time, Time>>;

  // The time since the last lap went to `stage`.
  void Lap(const char* stage) {
    const Time now = Clock::now();
    seconds_[stage] += Seconds(now - last_);
    laps_.emplace_back(stage, std::exchange(last_, now), now);
  }

  const std::map<std::string, double>& seconds() const { return seconds_; }
  const Laps& laps() const { return laps_; }

 private:
  Time last_ = Clock::now();
  std::map<std::string, double> seconds_;
  Laps laps_;
};

}  // namespace weightsync
