#pragma once

#include <cstdint>

namespace weightsync::cuda {

// One lane of a vector of 32-bit `words`.
template <int kLaneBytes, typename Vector>
__device__ __forceinline__ uint32_t LaneOf(const Vector& vector, int lane) {
  constexpr int kPerWord = 4 / kLaneBytes;
  constexpr uint32_t kMask = ~uint32_t{0} >> (32 - 8 * kLaneBytes);
  return (vector.words[lane / kPerWord] >> (8 * kLaneBytes * (lane % kPerWord))) & kMask;
}

}  // namespace weightsync::cuda
