#pragma once

#include "tests/simulation/world.h"

namespace weightsync::simulation {

// Starts random faults until about `until`, and returns when the last has been healed.
void InjectFaults(World& world, Time until);

}  // namespace weightsync::simulation
