#pragma once

#include <cstdint>
#include <string_view>

namespace weightsync::kernels {

// What an element's bits mean. Only the checks need that: transfers treat elements as bits.
struct NumberFormat {
  // `dtype` is as torch calls it. One that is not known counts as unsigned integers.
  static NumberFormat Of(std::string_view dtype, int width);
  // As Of, but for a complex dtype it gives the format of the real and imaginary parts.
  static NumberFormat OfParts(std::string_view dtype, int width) {
    return dtype == "complex64" && width == 8 ? Of("float32", 4) : Of(dtype, width);
  }

  bool is_float() const { return mantissa_bits > 0; }
  bool IsFinite(uint64_t bits) const { return special_mask == 0 || (bits & special_mask) != special; }
  bool IsInfinity(uint64_t bits) const;
  // The least number that a cast to this format, which has infinities, rounds to one.
  double LeastOverflow() const;
  // Infinity for any element that is not finite.
  double Value(uint64_t bits) const;

  int width = 0;
  bool is_signed = false;
  int mantissa_bits = 0;
  int bias = 0;
  // An element is a NaN or an infinity if these of its bits equal `special`.
  uint64_t special_mask = 0;
  uint64_t special = 0;
};

}  // namespace weightsync::kernels
