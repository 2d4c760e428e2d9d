#include "agent/kernels/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace weightsync::kernels {
namespace {

constexpr uint64_t kFloat64Exponent = uint64_t{0x7ff} << 52;
constexpr std::pair<std::string_view, NumberFormat> kFloats[] = {
    {"bfloat16", {2, true, 7, 127, 0x7f80, 0x7f80}},
    {"float16", {2, true, 10, 15, 0x7c00, 0x7c00}},
    {"float32", {4, true, 23, 127, 0x7f800000, 0x7f800000}},
    {"float64", {8, true, 52, 1023, kFloat64Exponent, kFloat64Exponent}},
    {"float8_e4m3fn", {1, true, 3, 7, 0x7f, 0x7f}},
    {"float8_e5m2", {1, true, 2, 15, 0x7c, 0x7c}},
    {"float8_e4m3fnuz", {1, true, 3, 8, 0xff, 0x80}},
    {"float8_e5m2fnuz", {1, true, 2, 16, 0xff, 0x80}},
    // Only an exponent, so it is compared as an integer.
    {"float8_e8m0fnu", {1, false, 0, 0, 0xff, 0xff}},
};

}  // namespace

NumberFormat NumberFormat::Of(std::string_view dtype, int width) {
  for (const auto& [name, format] : kFloats) {
    if (name == dtype && format.width == width) return format;
  }
  return {width, dtype.starts_with("int")};
}

bool NumberFormat::IsInfinity(uint64_t bits) const {
  const uint64_t mantissa = (uint64_t{1} << mantissa_bits) - 1;
  return is_float() && !IsFinite(bits) && special == special_mask && (bits & mantissa) == 0;
}

double NumberFormat::LeastOverflow() const { return std::ldexp(2 - std::ldexp(1, -mantissa_bits - 1), bias); }

double NumberFormat::Value(uint64_t bits) const {
  if (!IsFinite(bits)) return INFINITY;
  const int unused = 64 - 8 * width;
  if (!is_float()) {
    return is_signed ? static_cast<double>(static_cast<int64_t>(bits << unused) >> unused)
                     : static_cast<double>(bits);
  }
  if (bias == 127) return std::bit_cast<float>(static_cast<uint32_t>(bits << (32 - 8 * width)));
  const uint64_t sign = uint64_t{1} << (8 * width - 1);
  const uint64_t one = uint64_t{1} << mantissa_bits;
  const auto exponent = static_cast<int>((bits & ~sign) >> mantissa_bits);
  const double size = std::ldexp(static_cast<double>((bits & (one - 1)) + (exponent > 0 ? one : 0)),
                                 std::max(exponent, 1) - bias - mantissa_bits);
  return (bits & sign) != 0 ? -size : size;
}

}  // namespace weightsync::kernels
