#pragma once

#include <memory>

#include "agent/device/device.h"
#include "agent/kernels/kernels.h"

namespace weightsync {

// Loads the kernels. `device` outlives them. Work that is wholly on the host goes to the CPU's kernels.
absl::StatusOr<std::unique_ptr<Kernels>> CreateDeviceKernels(Device& device);

}  // namespace weightsync
