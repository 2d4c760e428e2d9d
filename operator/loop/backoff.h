#pragma once

#include <algorithm>

#include "common/clock.h"
#include "common/random_id.h"

namespace weightsync {

// Doubles from `first` to `longest`, with up to half as much again so that retries spread out.
inline Duration Backoff(int failures, Duration first, Duration longest) {
  const Duration base = std::min(first * (int64_t{1} << std::clamp(failures - 1, 0, 20)), longest);
  return base + Duration(RandomId() % (base.count() / 2 + 1));
}

}  // namespace weightsync
