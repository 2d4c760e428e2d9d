// Copies and patches for boxes with any strides, element by element.
#pragma once

#include "agent/executor/executor.h"

namespace weightsync::executor {

// Row-major strides for the task's extent.
void DenseStrides(const Task& task, int64_t* strides);

// Both sides have the task's extent, and elements of `width` bytes.
void CopyBox(const Task& task, int width, std::byte* to, const int64_t* to_strides, const std::byte* from,
             const int64_t* from_strides);

// Applies the changes of a kAdd or a kSet.
void PatchBox(const Task& task);

}  // namespace weightsync::executor
