#pragma once

#include <memory>

#include "agent/device/device.h"
#include "agent/kernels/kernels.h"

namespace weightsync {

// Fingerprints and copies on `device`, which outlives the result, with the CUDA executor's kernel. Work that
// is wholly on the host goes to the CPU's kernels.
absl::StatusOr<std::unique_ptr<Kernels>> CreateDeviceKernels(Device& device);

}  // namespace weightsync
