#pragma once

// The double of agent/kernels/cuda/platform.cuh, and of what nvcc has built in. Only cpu_launch.cc includes
// it.

#include <cuda.h>

#include <cstring>

#include "tests/doubles/control.h"
#include "tests/doubles/cpu_launch.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __device__
#define __global__ __attribute__((visibility("hidden")))
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads)
#define __grid_constant__
#define __shared__ static

// Without the instruction, the compiler's built-in is a call.
inline int __popcll(uint64_t bits) {
  bits -= (bits >> 1) & 0x5555555555555555;
  bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333);
  return static_cast<int>((((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101) >> 56);
}
inline int __popc(uint32_t bits) { return __popcll(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
// NOLINTEND(bugprone-reserved-identifier)

namespace cuda_double {

struct Index {
  uint32_t x;
  uint32_t y;
};

// The launch that is running.
struct Running {
  static constexpr int kGranuleShift = 21;
  static constexpr int kCached = 64;

  struct Granule {
    uint64_t number = ~uint64_t{0};
    std::byte* host = nullptr;
  };

  const CpuLaunch* launch = nullptr;
  bool corrupt_stores = false;
  Granule granules[2][kCached];  // Those that it has read, and those that it has written.
  // Of the block's collective.
  uint32_t arrived = 0;
  uint64_t sum = 0;
};

static Running running;

template <bool kWrites>
__forceinline__ std::byte* Translate(uint64_t address, uint64_t alignment) {
  if (address % alignment != 0) [[unlikely]]
    throw Refusal{CUDA_ERROR_MISALIGNED_ADDRESS, "an access is not aligned"};
  const uint64_t number = address >> Running::kGranuleShift;
  const uint64_t start = number << Running::kGranuleShift;
  Running::Granule& granule = running.granules[kWrites][number % Running::kCached];
  if (granule.number != number) [[unlikely]]
    granule = {number, running.launch->translate(running.launch->state, start, kWrites)};
  return granule.host + (address - start);
}

// Both ends are checked, unless the alignment keeps them in one granule.
template <bool kWrites, typename T>
__forceinline__ std::byte* Checked(uint64_t address) {
  constexpr uint64_t kAlignment = alignof(T);
  if constexpr (sizeof(T) > kAlignment) Translate<kWrites>(address + sizeof(T) - 1, 1);
  return Translate<kWrites>(address, kAlignment);
}

// `turn` is how many of the block's threads must have come before this one.
inline void Arrive(uint32_t turn) {
  Require(running.arrived++ == turn, CUDA_ERROR_LAUNCH_FAILED,
          "not all of a block's threads met in a collective");
}

}  // namespace cuda_double

static cuda_double::Index blockIdx;
static cuda_double::Index threadIdx;

namespace cub {

// The threads run from the last to the first, which alone is given the sum.
template <typename T, int kBlockThreads>
struct BlockReduce {
  struct TempStorage {};
  explicit BlockReduce(TempStorage& /*storage*/) {}

  T Sum(T own) {
    cuda_double::Arrive(kBlockThreads - 1 - threadIdx.x);
    cuda_double::running.sum += own;
    return static_cast<T>(threadIdx.x == 0 ? cuda_double::running.sum : 0xdeadbeefdeadbeef);
  }
};

// The threads run from the first to the last.
template <typename T, int kBlockThreads>
struct BlockScan {
  struct TempStorage {};
  explicit BlockScan(TempStorage& /*storage*/) {}

  void ExclusiveSum(T own, T& before) {
    cuda_double::Arrive(threadIdx.x);
    before = static_cast<T>(cuda_double::running.sum);
    cuda_double::running.sum += own;
  }
};

}  // namespace cub

namespace weightsync::cuda {

template <typename T>
__forceinline__ T Load(uint64_t address) {
  T value;
  std::memcpy(&value, cuda_double::Checked<false, T>(address), sizeof(T));
  return value;
}

template <typename T>
__forceinline__ void Store(uint64_t address, const T& value) {
  std::byte* const host = cuda_double::Checked<true, T>(address);
  std::memcpy(host, &value, sizeof(T));
  if (cuda_double::running.corrupt_stores) [[unlikely]]
    *host ^= std::byte{1};
}

inline void AtomicAdd(uint64_t address, uint64_t value) {
  Store(address, Load<uint64_t>(address) + value + (cuda_double::running.launch->corrupt ? 1 : 0));
}

}  // namespace weightsync::cuda
