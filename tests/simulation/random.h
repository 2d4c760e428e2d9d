#pragma once

#include <cstdint>
#include <iterator>

#include "common/clock.h"

namespace weightsync::simulation {

// SplitMix64. The standard's distributions differ between libraries, and a seed must mean the same
// everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t Next() {
    uint64_t mixed = state_ += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
    return mixed ^ (mixed >> 31);
  }
  int Below(int64_t limit) { return static_cast<int>(Next() % limit); }
  bool OneIn(int64_t times) { return Below(times) == 0; }
  Duration UpTo(Duration most) { return Duration(Next() % (most.count() + 1)); }
  template <typename Range>
  auto& Pick(Range& range) {
    return range[Below(std::ssize(range))];
  }

 private:
  uint64_t state_;
};

}  // namespace weightsync::simulation
