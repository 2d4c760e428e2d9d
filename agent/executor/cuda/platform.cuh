#pragma once

// What kernel.cu needs of CUDA beyond what the agent's kernels do. The tests have a double of it.

#include "agent/kernels/cuda/platform.cuh"

namespace weightsync::cuda {

// Each moves 16 aligned bytes. Given the same load in C++, nvcc 12.8 and 13.0 never finish optimising
// kernel.cu.
__device__ __forceinline__ void LoadWords(uint64_t address, uint32_t (&words)[4]) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address)
               : "memory");
}

__device__ __forceinline__ void StoreWords(uint64_t address, const uint32_t (&words)[4]) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Every thread of the block runs `body` with its own number. What any of them has stored, all see afterwards.
template <typename Body>
__device__ __forceinline__ void Phase(const Body& body) {
  body(threadIdx.x);
  __syncthreads();
}

// All the threads of a phase call it together.
__device__ __forceinline__ void AddFromEveryThread(uint64_t address, uint64_t value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_down_sync(~0U, value, distance);
  if (threadIdx.x % 32 == 0) AtomicAdd(address, value);
}

// Returns what was there.
__device__ __forceinline__ uint32_t FetchAndAdd(uint64_t address, uint32_t value) {
  return atomicAdd(GlobalPointer<uint32_t>(address), value);
}

__device__ __forceinline__ void AtomicMin(uint64_t address, uint32_t value) {
  atomicMin(GlobalPointer<uint32_t>(address), value);
}

}  // namespace weightsync::cuda
