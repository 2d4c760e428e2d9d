#pragma once

#include <string>

namespace weightsync::executor {

// What Linux says of the PCI device that the driver calls `bus_id`, or -1. `devices` is sysfs's folder of
// them.
int NumaNodeOf(const std::string& devices, std::string bus_id);

}  // namespace weightsync::executor
