// What every schedule has in common.
#pragma once

#include <chrono>

#include "common/clock.h"

namespace weightsync::simulation {

inline constexpr char kSync[] = "sync";
// spec.transfer.timeout
inline constexpr Duration kTimeout = std::chrono::seconds(2);

}  // namespace weightsync::simulation
