#pragma once

#include <cstddef>
#include <cstdint>

#include "agent/kernels/kernels.h"

namespace weightsync {

// The bytes that hold a mark for each of so many elements.
constexpr int64_t MarkBytes(int64_t elements) { return (elements + 7) / 8; }

// Lists the marked elements of `part`, which is a box of the dense `block`, with their values. `marks` has
// a bit for each element of the block, and another process may be writing it.
void GatherMarked(const ConstView& block, const std::byte* marks, const Box& part, Changes& changes);

}  // namespace weightsync
