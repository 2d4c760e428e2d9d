#pragma once

#include <cstdint>

namespace weightsync::kernels {

// The keys of the fingerprint. They are part of the wire format: docs/formats.md gives the formula.
// Every step of a mix can be undone, which is why the keys of one axis never repeat.

// Seeds the keys of one axis. `lane` is 1 only on the last axis, for the high half of an 8-byte element.
constexpr uint64_t AxisSeed(uint64_t salt, uint64_t axis, uint64_t lane) {
  uint64_t x = salt + (2 * axis + lane + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// For the last axis: a bijection of the indices below 2^31 onto the odd 32-bit numbers.
constexpr uint32_t ColumnKey(uint64_t seed, uint32_t index) {
  constexpr uint32_t kMask = ~uint32_t{0} >> 1;
  uint32_t x = (index + static_cast<uint32_t>(seed)) & kMask;
  x = ((x ^ (x >> 16)) * 0x21f0aaad) & kMask;
  x = ((x ^ (x >> 15) ^ static_cast<uint32_t>(seed >> 32)) * 0x735a2d97) & kMask;
  return 2 * (x ^ (x >> 15)) + 1;
}

// For every other axis: a bijection of the indices below 2^63 onto the odd 64-bit numbers.
constexpr uint64_t RowKey(uint64_t seed, uint64_t index) {
  constexpr uint64_t kMask = ~uint64_t{0} >> 1;
  uint64_t x = (index + seed) & kMask;
  x = ((x ^ (x >> 30)) * 0xbf58476d1ce4e5b9) & kMask;
  x = ((x ^ (x >> 27)) * 0x94d049bb133111eb) & kMask;
  return 2 * (x ^ (x >> 31)) + 1;
}

}  // namespace weightsync::kernels
