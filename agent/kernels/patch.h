#pragma once

#include "agent/kernels/kernels.h"

namespace weightsync {

// Kernels::Patch for host memory. Scattered writes gain nothing from SIMD, so all targets share it.
void PatchElements(const View& view, const Changes& changes, Direction direction);

}  // namespace weightsync
