#pragma once

#include <cstdint>

#include "tests/simulation/coverage.h"

namespace weightsync::simulation {

// Runs a sync through a storm of faults and the calm after it. A check that fails ends the program.
Coverage RunSchedule(uint64_t seed);

}  // namespace weightsync::simulation
