#pragma once

#include <cstddef>
#include <cstdint>

#include "agent/executor/cuda/table.h"

// Runs the executor's kernel.cu on the CPU.
namespace cuda_double {

// Addresses that a kernel may use, and where the host reaches them.
struct Range {
  // The faults of stores leave a kernel's own tables and the host's memory alone.
  enum Kind { kWeights, kScratch, kHost };

  uint64_t address = 0;
  uint64_t bytes = 0;
  std::byte* host = nullptr;
  Kind kind = kWeights;
};

// Between a kernel and the host's memory.
struct Traffic {
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
};

struct CpuLaunch {
  uint32_t blocks;
  weightsync::executor::kernel::Arguments arguments;
  bool corrupt;
  bool idle;
  // The range that holds all these bytes. It throws if the kernel may not use them so.
  Range (*translate)(void* state, uint64_t address, uint64_t bytes, bool writes);
  void* state;
};

// One at a time in a process. It throws a Refusal where a device would fault.
Traffic RunOnCpu(const CpuLaunch& launch);

}  // namespace cuda_double
