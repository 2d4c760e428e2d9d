#pragma once

// What kernel.cu needs of CUDA. The tests have a double of it, which checks each access.

#include <cstdint>

namespace weightsync::cuda {

// `address` is in global memory, and aligned for T.
template <typename T>
__device__ __forceinline__ T* GlobalPointer(uint64_t address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

template <typename T>
__device__ __forceinline__ T Load(uint64_t address) {
  return *GlobalPointer<const T>(address);
}

template <typename T>
__device__ __forceinline__ void Store(uint64_t address, const T& value) {
  *GlobalPointer<T>(address) = value;
}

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
  if (threadIdx.x % 32 == 0) atomicAdd(GlobalPointer<unsigned long long>(address), value);
}

// Returns the value before the addition.
__device__ __forceinline__ uint32_t FetchAndAdd(uint64_t address, uint32_t value) {
  return atomicAdd(GlobalPointer<uint32_t>(address), value);
}

__device__ __forceinline__ void AtomicMin(uint64_t address, uint32_t value) {
  atomicMin(GlobalPointer<uint32_t>(address), value);
}

__device__ __forceinline__ void AtomicMax(uint64_t address, uint32_t value) {
  atomicMax(GlobalPointer<uint32_t>(address), value);
}

}  // namespace weightsync::cuda
