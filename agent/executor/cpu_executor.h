#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "agent/executor/executor.h"

namespace weightsync::executor {

// The SIMD targets that were compiled and that this CPU runs, fastest first.
std::vector<const char*> CpuTargets();

// With no `target`, the fastest. Throws Failure for one that is not among those.
std::unique_ptr<Executor> CreateCpuExecutor(std::string_view target = {});

}  // namespace weightsync::executor
