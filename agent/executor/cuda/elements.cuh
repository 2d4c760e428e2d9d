#pragma once

// A part of kernel.cu: loads and stores of elements and vectors, at any alignment.

#include "agent/executor/cuda/table.h"

#ifdef __CUDACC__
#include "agent/executor/cuda/platform.cuh"
#endif

namespace weightsync::executor::kernel {

using cuda::Load;
using cuda::Phase;
using cuda::Store;
using list::Op;
using list::Type;

// Past the end of a row it holds zeros.
struct Vector {
  __device__ Vector() : Vector(0, 0, 0, 0) {}
  __device__ Vector(uint32_t a, uint32_t b, uint32_t c, uint32_t d) : words{a, b, c, d} {}
  // With the default one, nvcc 12.8 never finishes optimising a choice between several vectors.
  __device__ Vector(const Vector& v) : Vector(v.words[0], v.words[1], v.words[2], v.words[3]) {}
  Vector& operator=(const Vector&) = default;

  uint32_t words[4];
};

__device__ __forceinline__ uint32_t Least(uint32_t a, uint32_t b) { return a < b ? a : b; }

// One lane of a vector of 32-bit `words`.
template <int kLaneBytes>
__device__ __forceinline__ uint32_t LaneOf(const Vector& vector, int lane) {
  constexpr int kPerWord = 4 / kLaneBytes;
  constexpr uint32_t kMask = ~uint32_t{0} >> (32 - 8 * kLaneBytes);
  return (vector.words[lane / kPerWord] >> (8 * kLaneBytes * (lane % kPerWord))) & kMask;
}

__device__ __forceinline__ Vector LoadWhole(uint64_t address) {
  Vector vector;
  cuda::LoadWords(address, vector.words);
  return vector;
}

__device__ __forceinline__ uint64_t LoadBits(uint64_t address, int width) {
  if (width == 2 && address % 2 == 0) return Load<uint16_t>(address);
  if (width == 4 && address % 4 == 0) return Load<uint32_t>(address);
  if (width == 8 && address % 8 == 0) return Load<uint64_t>(address);
  uint64_t bits = 0;
#pragma unroll 1
  for (int i = 0; i < width; ++i) bits |= uint64_t{Load<uint8_t>(address + i)} << (8 * i);
  return bits;
}

__device__ __forceinline__ void StoreBits(uint64_t address, int width, uint64_t bits) {
  if (width == 2 && address % 2 == 0) return Store(address, static_cast<uint16_t>(bits));
  if (width == 4 && address % 4 == 0) return Store(address, static_cast<uint32_t>(bits));
  if (width == 8 && address % 8 == 0) return Store(address, bits);
#pragma unroll 1
  for (int i = 0; i < width; ++i) Store(address + i, static_cast<uint8_t>(bits >> (8 * i)));
}

__device__ __forceinline__ Vector VectorOf(uint64_t low, uint64_t high) {
  return {static_cast<uint32_t>(low), static_cast<uint32_t>(low >> 32), static_cast<uint32_t>(high),
          static_cast<uint32_t>(high >> 32)};
}

// It shifts the elements into two halves, since an array with a variable index would leave the registers.
template <typename Element>
__device__ __forceinline__ Vector Gather(int count, int width, const Element& element) {
  uint64_t low = 0;
  uint64_t high = 0;
#pragma unroll 1
  for (int i = count - 1; i >= 0; --i) {
    high = width == 8 ? low : high << (8 * width) | low >> (64 - 8 * width);
    low = (width == 8 ? 0 : low << (8 * width)) | element(i);
  }
  return VectorOf(low, high);
}

__device__ __forceinline__ bool IsOneAccess(uint64_t address, int64_t stride, int count, int width) {
  return stride == 1 && count * width == kVectorBytes && address % kVectorBytes == 0;
}

template <typename Address>
__device__ __forceinline__ void Scatter(int count, int width, const Vector& vector, const Address& address) {
  uint64_t low = uint64_t{vector.words[1]} << 32 | vector.words[0];
  uint64_t high = uint64_t{vector.words[3]} << 32 | vector.words[2];
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    StoreBits(address(i), width, low);
    low = width == 8 ? high : low >> (8 * width) | high << (64 - 8 * width);
    high = width == 8 ? 0 : high >> (8 * width);
  }
}

__device__ __forceinline__ void StoreVector(uint64_t address, int64_t stride, int count, int width,
                                            const Vector& vector) {
  if (IsOneAccess(address, stride, count, width)) return cuda::StoreWords(address, vector.words);
  Scatter(count, width, vector, [&](int i) { return address + i * stride * width; });
}

__device__ __forceinline__ Vector LoadData(uint64_t address, int count, int width) {
  if (IsOneAccess(address, 1, count, width)) return LoadWhole(address);
  return Gather(count, width, [&](int i) { return LoadBits(address + i * width, width); });
}

}  // namespace weightsync::executor::kernel
