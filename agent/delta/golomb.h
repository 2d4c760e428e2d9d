// Lists of small numbers, in Rice's code or the exponential Golomb code. docs/formats.md gives their bits.
// Unlike a general compressor's, these need no table, which would outweigh the changes of a small piece.
#pragma once

#include <cstdint>
#include <span>

#include "agent/delta/bits.h"

namespace weightsync::delta {

// Every number is below 2^63.
using Numbers = std::span<uint64_t>;

// The most that a list of so many numbers takes.
constexpr size_t MaxListBytes(size_t count) { return 1 + 17 * count; }

void PutList(std::span<const uint64_t> numbers, BitWriter& writer);

// Fills `numbers`. False if the bits end first, or hold no such list.
bool TakeList(BitReader& reader, Numbers numbers);

}  // namespace weightsync::delta
