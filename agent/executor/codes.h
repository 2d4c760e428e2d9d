// The codes that floats are quantised to. nvcc compiles these too.
#pragma once

#include <bit>
#include <cstdint>

#include "agent/executor/cast.h"

namespace weightsync::codes {

enum class Code : uint8_t {
  kE4M3,  // A float8_e4m3fn.
  kInt4,  // The integer plus 8. Eight make an element of four bytes, the first in its lowest bits.
  kE2M1,  // Its sign is bit 3. Two make a byte, the first in its low bits.
};

constexpr int BitsOf(Code code) { return code == Code::kE4M3 ? 8 : 4; }
constexpr int WidthOf(Code code) { return code == Code::kInt4 ? 4 : 1; }
// How many make an element. Zero bits fill a row's last one.
constexpr int PackingOf(Code code) { return 8 * WidthOf(code) / BitsOf(code); }
constexpr float LowestOf(Code code) { return code == Code::kE4M3 ? -448 : code == Code::kInt4 ? -8 : -6; }
constexpr float HighestOf(Code code) { return code == Code::kInt4 ? 7 : -LowestOf(code); }

// How a float and its block's factor make a code: in float32, with ties to even.
struct Arithmetic {
  Code code;
  bool multiplies;  // The float is multiplied by the factor. Otherwise it is divided.
  bool rounds;      // The result is then rounded to the checkpoint's type.
  bool adds_zero;   // A result of exactly -0 then loses its sign.
  // It is clamped to these, which lie within the code's range and on either side of 0. A NaN stays one in
  // E4M3, and is `high` in the codes that have none.
  float low;
  float high;
};

// The value that a checkpoint of `dtype` holds, as the bits of a float32.
constexpr uint32_t Rounded(uint64_t bits, list::Type type, list::Type dtype) {
  const list::Type kept = cast::WidthOf(dtype) == 2 ? dtype : type;
  if (type != kept) bits = cast::Cast(bits, type, kept);
  return static_cast<uint32_t>(cast::Cast(bits, kept, list::Type::kFloat32));
}

// A float with few digits, whose subnormals are multiples of 2^(kLeastExponent - kMantissaBits).
template <int kMantissaBits, int kLeastExponent>
struct SmallFloat {
  static constexpr int kCut = 23 - kMantissaBits;
  // The bits of the float32 that is its least normal number.
  static constexpr uint32_t kLeast = uint32_t{127 + kLeastExponent} << 23;
  // Added to the exponent of a number, it gives a float32 whose unit is the small float's. The hardware then
  // rounds their sum as the small float needs, and leaves the digits in its lowest bits.
  static constexpr uint32_t kShift = uint32_t{kCut} << 23;

  // `size` is the bits of a float32 within the range, without the sign.
  static constexpr uint32_t Encode(uint32_t size) {
    const uint32_t exponent = size < kLeast ? kLeast : size & 0x7f800000;
    const auto sum =
        std::bit_cast<uint32_t>(std::bit_cast<float>(size) + std::bit_cast<float>(exponent + kShift));
    return (sum & 0xff) + ((exponent - kLeast) >> kCut);
  }
};
using E4M3 = SmallFloat<3, -6>;
using E2M1 = SmallFloat<1, 0>;

// Added to a small number, it leaves the nearest integer plus 8 in the lowest bits.
inline constexpr float kInt4Shift = 0x1p23F + 8;

// `value` has been rounded to `dtype`.
constexpr uint32_t Encode(float value, float factor, const Arithmetic& arithmetic, list::Type dtype) {
  auto bits = std::bit_cast<uint32_t>(arithmetic.multiplies ? value * factor : value / factor);
  if (arithmetic.rounds) bits = Rounded(bits, list::Type::kFloat32, dtype);
  if (arithmetic.adds_zero && bits == 0x80000000) bits = 0;
  if (arithmetic.code == Code::kE4M3 && cast::IsNaN(bits)) return 0x7f;
  const auto scaled = std::bit_cast<float>(bits);
  const float clamped = scaled < arithmetic.low    ? arithmetic.low
                        : scaled < arithmetic.high ? scaled
                                                   : arithmetic.high;
  if (arithmetic.code == Code::kInt4) return std::bit_cast<uint32_t>(clamped + kInt4Shift) & 0xf;
  const uint32_t sign = std::bit_cast<uint32_t>(clamped) >> 31,
                 size = std::bit_cast<uint32_t>(clamped) & 0x7fffffff;
  return arithmetic.code == Code::kE4M3 ? sign << 7 | E4M3::Encode(size) : sign << 3 | E2M1::Encode(size);
}

}  // namespace weightsync::codes
