#include "agent/checker/scramble.h"

#include "agent/kernels/elements.h"
#include "agent/plan/piece.h"

namespace weightsync {

Scrambler::Scrambler(const Shard& shard)
    : format_(NumberFormat::Of(shard.dtype.name, shard.dtype.width)),
      salt_(HashText(shard.name + ToString(shard.box))),
      one_(static_cast<uint64_t>(format_.bias) << format_.mantissa_bits),
      free_bits_((uint64_t{1} << (8 * format_.width - 1)) | ((uint64_t{1} << format_.mantissa_bits) - 1)) {}

void Scrambler::Write(std::byte* to, const std::byte* originals, int64_t first, int64_t count) const {
  // A copy, which the stores cannot alias, stays in registers.
  WithElementType(format_.width, [=, self = *this]<typename T>(T) {
    for (int64_t i = 0; i < count; ++i)
      StoreElement(static_cast<T>(self.Bits(first + i, LoadElement<T>(originals, i))), to, i);
  });
}

}  // namespace weightsync
