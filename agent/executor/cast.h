// Casts between floats, on their bits. They round as torch's do: once, and to nearest even.
// Every NaN becomes the type's one canonical NaN. nvcc compiles these too.
#pragma once

#include <bit>
#include <cstdint>

#include "agent/executor/list.h"

namespace weightsync::cast {

inline constexpr uint16_t kFloat16NaN = 0x7e00;
inline constexpr uint16_t kBfloat16NaN = 0x7fc0;
inline constexpr uint32_t kFloat32NaN = 0x7fc00000;
inline constexpr uint64_t kFloat64NaN = uint64_t{0x7ff8} << 48;

constexpr int WidthOf(list::Type type) {
  return type == list::Type::kFloat64 ? 8 : type == list::Type::kFloat32 ? 4 : 2;
}

constexpr bool IsNaN(uint32_t float32) { return (float32 & 0x7fffffff) > 0x7f800000; }

constexpr uint32_t FromFloat16(uint32_t bits) {
  const uint32_t size = bits & 0x7fff;
  // A subnormal is its mantissa times 2^-24, which float32 holds exactly and as a normal number.
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F);
  const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
  return (bits & 0x8000) << 16 | (size < 0x400 ? subnormal : normal);
}

constexpr uint16_t ToFloat16(uint32_t float32) {
  const uint32_t size = float32 & 0x7fffffff;
  // Adding one half has the hardware round to a multiple of 2^-24, which is a subnormal's unit.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3f000000;
  const uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  const uint32_t finite = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : 0x7c00;
  return IsNaN(float32) ? kFloat16NaN : static_cast<uint16_t>((float32 >> 16 & 0x8000) | finite);
}

constexpr uint16_t ToBfloat16(uint32_t float32) {
  return IsNaN(float32) ? kBfloat16NaN
                        : static_cast<uint16_t>((float32 + 0x7fff + (float32 >> 16 & 1)) >> 16);
}

// Cuts a float64 to 16 digits, the last of which is set if any below it was. float32 holds that, so the way
// to a 16-bit float leads through it without a second rounding.
constexpr uint64_t RoundToOdd(uint64_t float64) {
  constexpr uint64_t kCut = (uint64_t{1} << 37) - 1;
  return (float64 | ((float64 & kCut) + kCut)) & ~kCut;
}

// Neither type is kBits. If they are the same, it is float32.
constexpr uint64_t Cast(uint64_t bits, list::Type from, list::Type to) {
  using list::Type;
  if (from == Type::kFloat64 && to != Type::kFloat32) bits = RoundToOdd(bits);
  const auto low = static_cast<uint32_t>(bits);
  const uint32_t float32 = from == Type::kFloat16    ? FromFloat16(low)
                           : from == Type::kBfloat16 ? low << 16
                           : from == Type::kFloat32
                               ? low
                               : std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(bits)));
  if (to == Type::kFloat16) return ToFloat16(float32);
  if (to == Type::kBfloat16) return ToBfloat16(float32);
  if (to == Type::kFloat32) return IsNaN(float32) ? kFloat32NaN : float32;
  return IsNaN(float32) ? kFloat64NaN : std::bit_cast<uint64_t>(double{std::bit_cast<float>(float32)});
}

}  // namespace weightsync::cast
