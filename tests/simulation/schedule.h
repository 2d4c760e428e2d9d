#pragma once

#include <cstdint>

#include "tests/simulation/coverage.h"

namespace weightsync::simulation {

// Runs a sync through random faults, and then requires it to recover. A check that fails ends the program.
Coverage RunSchedule(uint64_t seed);

}  // namespace weightsync::simulation
