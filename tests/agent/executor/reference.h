#pragma once

#include "agent/executor/executor.h"

namespace weightsync::executor {

// Carries a task out on the host, an element at a time. It casts by arithmetic on the numbers, and so shares
// nothing with cast.h or codes.h.
void RunReference(Task& task);

// The same for Executor::Measure.
void MeasureReference(const Blocks& blocks);

// The element with this row-major index is that many elements from the first, under `strides`.
int64_t OffsetOf(const Task& task, const int64_t* strides, int64_t position);

// Of the nearest float.
uint64_t BitsOf(double value, list::Type type);

uint64_t LoadBits(const std::byte* data, int width);
void StoreBits(std::byte* data, int width, uint64_t bits);

}  // namespace weightsync::executor
