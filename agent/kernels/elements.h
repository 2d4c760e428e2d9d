#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

namespace weightsync::kernels {

static_assert(std::endian::native == std::endian::little, "Fingerprints and frames are little-endian.");

// Element `index` of an array that need not be aligned.
template <typename T>
T LoadElement(const void* array, int64_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(array) + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void StoreElement(T value, void* array, int64_t index = 0) {
  std::memcpy(static_cast<std::byte*>(array) + index * sizeof(T), &value, sizeof(T));
}

// Calls `function` with a zero of the unsigned type that is `width` bytes wide: 1, 2, 4 or 8.
template <typename Function>
auto WithElementType(int width, Function function) {
  switch (width) {
    case 1:
      return function(uint8_t{});
    case 2:
      return function(uint16_t{});
    case 4:
      return function(uint32_t{});
    default:
      return function(uint64_t{});
  }
}

// Whether the positions rise strictly, and end before `end`.
inline bool RiseBelow(const uint32_t* positions, int64_t count, int64_t end) {
  // With no early exit, the compiler vectorises this loop.
  uint32_t falls = 0;
  for (int64_t i = 1; i < count; ++i) falls |= positions[i] <= positions[i - 1] ? 1 : 0;
  return falls == 0 && (count == 0 || positions[count - 1] < end);
}

// Room for `size` entries. It never shrinks the buffer, so reuse neither allocates nor zero-fills.
template <typename T>
T* GrowTo(std::vector<T>& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return buffer.data();
}

}  // namespace weightsync::kernels
