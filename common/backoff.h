#pragma once

#include <algorithm>

#include "common/clock.h"
#include "common/random_id.h"

namespace weightsync {

// How long to leave something alone after it has failed. Not thread-safe.
class Backoff {
 public:
  // Returns the wait. It doubles from `first` to `longest` with each failure in a row, and is up to half as
  // long again so that retries spread out.
  Duration Fail(Duration first, Duration longest) {
    Duration least = first;
    for (int i = 0; i < failures_ && least < longest; ++i) least *= 2;
    if (least < longest) ++failures_;
    least = std::min(least, longest);
    const Duration wait = least + Duration(RandomId() % (least.count() / 2 + 1));
    until_ = Clock::now() + wait;
    return wait;
  }
  void Reset() { *this = {}; }
  bool waiting() const { return Clock::now() < until_; }

 private:
  int failures_ = 0;
  Time until_;
};

}  // namespace weightsync
