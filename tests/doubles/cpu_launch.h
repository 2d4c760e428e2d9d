#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

// Runs kernels.cu on the CPU.
namespace cuda_double {

struct CpuKernel {
  const char* name;
  size_t argument_bytes;
  // Runs the current block, each of its threads to the end before the next.
  void (*run_block)(const void* argument);
  bool writes_weights = false;
};

struct CpuLaunch {
  const CpuKernel* kernel;
  uint32_t grid_x;
  uint32_t grid_y;
  const void* argument;
  bool corrupt;
  // Where the host reaches the granule that begins at a device address. It throws if the kernel may not.
  std::byte* (*translate)(void* state, uint64_t granule, bool writes);
  void* state;
};

// Null if there is none.
const CpuKernel* FindCpuKernel(std::string_view name);
// One at a time in a process. It throws a Refusal where a device would fault.
void RunOnCpu(const CpuLaunch& launch);

}  // namespace cuda_double
