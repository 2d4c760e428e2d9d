#include "tests/doubles/cpu_launch.h"

#include "tests/doubles/platform.h"
// They must come after it.
#include "agent/executor/cuda/kernel.cu"
#include "agent/kernels/cuda/kernels.cu"

namespace cuda_double {
namespace {

namespace cuda = weightsync::cuda;
namespace rank = weightsync::executor::kernel;

// The threads run from the last to the first, which alone is given a collective's sum.
template <typename Argument, void (*kKernel)(Argument)>
__attribute__((flatten)) void RunBlock(const void* bytes) {
  Argument argument;
  std::memcpy(&argument, bytes, sizeof(argument));
  for (uint32_t turn = 0; turn < cuda::kThreads; ++turn) {
    threadIdx.x = cuda::kThreads - 1 - turn;
    kKernel(argument);
  }
}

template <typename Argument, void (*kKernel)(Argument)>
constexpr CpuKernel Entry(const char* name, bool writes_weights = false) {
  return {name, sizeof(Argument), RunBlock<Argument, kKernel>, writes_weights};
}

// Its phases loop over the threads.
void RunRankBlock(const void* bytes) {
  rank::Arguments arguments;
  std::memcpy(&arguments, bytes, sizeof(arguments));
  rank::RunTiles(arguments);
}
static_assert(rank::kThreads == cuda::kThreads);

constexpr CpuKernel kCpuKernels[] = {
    Entry<cuda::FingerprintArguments, cuda::Fingerprint>("Fingerprint"),
    Entry<cuda::Walk, cuda::Copy>("Copy", true),
    {rank::kName, sizeof(rank::Arguments), RunRankBlock, true},
};
static_assert(std::size(kCpuKernels) == std::size(cuda::kKernelNames) + 1);

}  // namespace

const CpuKernel* FindCpuKernel(std::string_view name) {
  for (const CpuKernel& kernel : kCpuKernels) {
    if (kernel.name == name) return &kernel;
  }
  return nullptr;
}

// A device runs blocks in any order, so these go backwards.
Traffic RunOnCpu(const CpuLaunch& launch) {
  running = {&launch, (launch.corrupt || launch.idle) && launch.kernel->writes_weights};
  for (uint32_t y = launch.grid_y; y-- > 0;) {
    for (uint32_t x = launch.grid_x; x-- > 0;) {
      blockIdx = {x, y};
      running.arrived = 0;
      running.sum = 0;
      launch.kernel->run_block(launch.argument);
      if (running.arrived > 0) Arrive(cuda::kThreads);
    }
  }
  return running.traffic;
}

}  // namespace cuda_double
