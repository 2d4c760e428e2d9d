#pragma once

#include <cstddef>
#include <cstdint>

#include "agent/kernels/elements.h"
#include "agent/kernels/numbers.h"
#include "agent/plan/layout.h"
#include "agent/plan/piece.h"

namespace weightsync::audit {

// What a reset puts in a shard: for each element, something else than it held. Floats become numbers from
// 1 to 2 in size, so that code which reads them meanwhile meets no NaN. Anything else may be an index or a
// flag, and only has its lowest bit flipped.
class Scrambler {
 public:
  explicit Scrambler(const Shard& shard)
      : format_(kernels::NumberFormat::Of(shard.dtype.name, shard.dtype.width)),
        salt_(plan::HashText(shard.name + ToString(shard.box))),
        one_(static_cast<uint64_t>(format_.bias) << format_.mantissa_bits),
        free_bits_((uint64_t{1} << (8 * format_.width - 1)) | ((uint64_t{1} << format_.mantissa_bits) - 1)) {}

  const kernels::NumberFormat& format() const { return format_; }

  // For the shard's element number `index`.
  uint64_t Bits(int64_t index, uint64_t original) const {
    if (!format_.is_float()) return original ^ 1;
    uint64_t noise = (index + salt_) * 0x9e3779b97f4a7c15;
    noise = (noise ^ (noise >> 29)) * 0xbf58476d1ce4e5b9;
    const uint64_t bits = one_ | ((noise ^ (noise >> 32)) & free_bits_);
    return bits == original ? bits ^ 1 : bits;
  }

  // Scrambles `count` elements, of which the first is number `first`.
  void Write(std::byte* to, const std::byte* originals, int64_t first, int64_t count) const {
    // A copy, which the stores cannot alias, stays in registers.
    kernels::WithElementType(format_.width, [=, self = *this]<typename T>(T) {
      for (int64_t i = 0; i < count; ++i) {
        const uint64_t bits = self.Bits(first + i, kernels::LoadElement<T>(originals, i));
        kernels::StoreElement(static_cast<T>(bits), to, i);
      }
    });
  }

 private:
  kernels::NumberFormat format_;
  uint64_t salt_;
  uint64_t one_;
  uint64_t free_bits_;  // The sign and the mantissa.
};

}  // namespace weightsync::audit
