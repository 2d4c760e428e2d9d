#pragma once

#include <algorithm>
#include <cstdint>

#include "agent/memory/arena.h"

namespace weightsync::transport {

// A move is cut into slices of about one size, and each goes by whichever connection is free first. This
// comes before each slice's bytes.
struct Slice {
  static constexpr int64_t kMostBytes = 512 << 10;

  static int64_t Count(int64_t move_bytes) { return (move_bytes + kMostBytes - 1) / kMostBytes; }
  static Slice Of(uint64_t move, int64_t move_bytes, int64_t index) {
    constexpr int64_t kTlsRecord = 16 << 10;
    const int64_t count = Count(move_bytes);
    const int64_t each = memory::RoundUp((move_bytes + count - 1) / count, kTlsRecord);
    return {move, static_cast<uint32_t>(index * each),
            static_cast<uint32_t>(std::min(each, move_bytes - index * each))};
  }
  bool operator==(const Slice&) const = default;

  uint64_t move;  // Counted from zero, on each link.
  uint32_t offset;
  uint32_t bytes;
};
static_assert(sizeof(Slice) == 16);

}  // namespace weightsync::transport
