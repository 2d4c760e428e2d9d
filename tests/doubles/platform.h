#pragma once

// The double of platform.cuh, and of what nvcc has built in. Only cpu_launch.cc includes it.

#include <cuda.h>

#include <algorithm>
#include <cstring>

#include "tests/doubles/control.h"
#include "tests/doubles/cpu_launch.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __device__
#define __global__ __attribute__((visibility("hidden")))
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(threads, blocks)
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
};

// The launch that is running.
struct Running {
  static constexpr int kCached = 4;

  const CpuLaunch* launch = nullptr;
  bool faulty_stores = false;
  Range ranges[2][kCached];  // The last that it has read, and the last that it has written.
  Traffic traffic;
  // Of the block's collective.
  uint32_t arrived = 0;
  uint64_t sum = 0;
};

static Running running;

__attribute__((noinline)) inline const Range& Remember(uint64_t address, uint64_t bytes, bool writes) {
  Range* const ranges = running.ranges[writes];
  std::copy_backward(ranges, ranges + Running::kCached - 1, ranges + Running::kCached);
  return ranges[0] = running.launch->translate(running.launch->state, address, bytes, writes);
}

template <bool kWrites, typename T>
__forceinline__ const Range& RangeOf(uint64_t address) {
  if (address % alignof(T) != 0) [[unlikely]]
    throw Refusal{CUDA_ERROR_MISALIGNED_ADDRESS, "an access is not aligned"};
  for (const Range& range : running.ranges[kWrites]) {
    const uint64_t offset = address - range.address;
    if (offset < range.bytes && offset + sizeof(T) <= range.bytes) return range;
  }
  return Remember(address, sizeof(T), kWrites);
}

// `turn` is how many of the block's threads must have come before this one.
inline void Arrive(uint32_t turn) {
  Require(running.arrived++ == turn, CUDA_ERROR_LAUNCH_FAILED,
          "not all of a block's threads met in a collective");
}

}  // namespace cuda_double

static cuda_double::Index blockIdx;
static cuda_double::Index threadIdx;

namespace weightsync::cuda {

using executor::kernel::kThreads;

template <typename T>
__forceinline__ T Load(uint64_t address) {
  const cuda_double::Range& range = cuda_double::RangeOf<false, T>(address);
  if (range.kind == cuda_double::Range::kHost) cuda_double::running.traffic.read_bytes += sizeof(T);
  T value;
  std::memcpy(&value, range.host + (address - range.address), sizeof(T));
  return value;
}

template <typename T>
__forceinline__ void Store(uint64_t address, const T& value) {
  using cuda_double::running;
  const cuda_double::Range& range = cuda_double::RangeOf<true, T>(address);
  if (range.kind == cuda_double::Range::kHost) running.traffic.written_bytes += sizeof(T);
  const bool faulty = running.faulty_stores && range.kind == cuda_double::Range::kWeights;
  if (faulty && running.launch->idle) [[unlikely]]
    return;
  std::byte* const host = range.host + (address - range.address);
  std::memcpy(host, &value, sizeof(T));
  if (faulty) [[unlikely]]
    *host ^= std::byte{1};
}

// A PCIe link need not carry atomic operations.
template <typename T>
T LoadForAtomic(uint64_t address) {
  cuda_double::Require(cuda_double::RangeOf<true, T>(address).kind != cuda_double::Range::kHost,
                       CUDA_ERROR_ILLEGAL_ADDRESS, "an atomic operation is on the host's memory");
  return Load<T>(address);
}

// A corrupt sum is off by 2, which a corrupt store of it cannot flip back.
inline void AtomicAdd(uint64_t address, uint64_t value) {
  Store(address, LoadForAtomic<uint64_t>(address) + value + (cuda_double::running.launch->corrupt ? 2 : 0));
}

struct alignas(16) Words {
  uint32_t words[4];
};

__forceinline__ void LoadWords(uint64_t address, uint32_t (&words)[4]) {
  const auto loaded = Load<Words>(address);
  std::memcpy(words, &loaded, sizeof(words));
}

__forceinline__ void StoreWords(uint64_t address, const uint32_t (&words)[4]) {
  Store(address, Words{{words[0], words[1], words[2], words[3]}});
}

// Backwards, so that a thread which counts on an earlier one in the same phase is found out.
template <typename Body>
__attribute__((noinline)) void Phase(const Body& body) {
  for (threadIdx.x = kThreads; threadIdx.x-- > 0;) body(threadIdx.x);
}

inline void AddFromEveryThread(uint64_t address, uint64_t value) {
  cuda_double::Arrive(kThreads - 1 - threadIdx.x);
  cuda_double::running.sum += value;
  if (threadIdx.x == 0) AtomicAdd(address, cuda_double::running.sum);
}

inline uint32_t FetchAndAdd(uint64_t address, uint32_t value) {
  const auto before = LoadForAtomic<uint32_t>(address);
  Store(address, before + value);
  return before;
}

inline void AtomicMin(uint64_t address, uint32_t value) {
  Store(address, std::min(LoadForAtomic<uint32_t>(address), value));
}

inline void AtomicMax(uint64_t address, uint32_t value) {
  Store(address, std::max(LoadForAtomic<uint32_t>(address), value));
}

}  // namespace weightsync::cuda
