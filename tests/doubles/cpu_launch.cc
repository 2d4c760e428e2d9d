#include "tests/doubles/cpu_launch.h"

#include "tests/doubles/platform.h"
// It must come after platform.h.
#include "agent/executor/cuda/kernel.cu"

namespace cuda_double {

// A device runs blocks in any order, so these go backwards. The kernel's phases loop over the threads.
Traffic RunOnCpu(const CpuLaunch& launch) {
  running = {&launch, launch.corrupt || launch.idle};
  for (blockIdx.x = launch.blocks; blockIdx.x-- > 0;) {
    running.arrived = 0;
    running.sum = 0;
    weightsync::executor::kernel::RunTiles(launch.arguments);
    if (running.arrived > 0) Arrive(weightsync::cuda::kThreads);
  }
  return running.traffic;
}

}  // namespace cuda_double
