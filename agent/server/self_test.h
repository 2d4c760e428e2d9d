// What an agent tries on a GPU before it trusts it with weights.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "agent/kernels/gpu.h"

namespace weightsync {

// In the order in which they run. A GPU that fails either of the first two is not used at all.
inline constexpr const char* kGpuChecks[] = {"context", "kernels", "pinning", "windows", "nccl"};

// Tells `report` how each check has ended.
void RunGpuChecks(const std::string& uuid, const std::function<void(const absl::Status&)>& report);

}  // namespace weightsync
