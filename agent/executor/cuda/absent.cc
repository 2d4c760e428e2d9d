// In place of the GPU's executor, in a build without CUDA.

#include "agent/executor/cuda/gpu_executor.h"

namespace weightsync::executor {

constexpr char kAbsent[] = "this build of WeightSync has no CUDA kernels.";

GpuIdentity IdentifyGpu(const DriverLookup& /*driver*/, int /*ordinal*/) { throw Failure(kAbsent); }

std::unique_ptr<GpuExecutor> CreateGpuExecutor(const DriverLookup& /*driver*/, int /*ordinal*/) {
  throw Failure(kAbsent);
}

}  // namespace weightsync::executor
