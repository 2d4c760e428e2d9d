#pragma once

// What kernels.cu needs of CUDA. The tests have a double of it, which checks each access.

#include <cstdint>
#include <cub/block/block_reduce.cuh>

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

__device__ __forceinline__ void AtomicAdd(uint64_t address, uint64_t value) {
  atomicAdd(GlobalPointer<unsigned long long>(address), value);
}

}  // namespace weightsync::cuda
