// Where a box's elements come from, when strides alone do not say. The CUDA kernel takes these as they are.
#pragma once

#include <cstdint>

#include "agent/executor/codes.h"
#include "agent/executor/list.h"

namespace weightsync::executor {

// A box of floats that is cut into blocks, and a table with a float32 for each block that it touches. Both
// are on one device. The box has at least two axes, and fewer than 2^31 rows.
struct alignas(16) Blocks {
  struct Axis {
    constexpr uint32_t BlockOf(uint32_t index) const { return (phase + index) / block; }

    // In elements.
    int64_t stride;
    int64_t table_stride;
    uint32_t extent;
    uint32_t block;
    uint32_t phase;  // Where in its block the first element is. With the extent, it is below 2^31.
  };

  // The addresses of a row's first float, and of that float's entry in the table.
  struct Row {
    uint64_t floats;
    uint64_t entries;
  };

  constexpr const Axis& columns() const { return axis[axes - 1]; }
  constexpr int width() const { return cast::WidthOf(type); }

  constexpr uint32_t rows() const {
    uint32_t rows = 1;
    for (int i = 0; i < axes - 1; ++i) rows *= axis[i].extent;
    return rows;
  }

  // Rows count in row-major order.
  constexpr Row RowAt(uint32_t row) const {
    Row found = {floats, table};
    for (int i = axes - 2; i >= 0; --i) {
      const uint32_t outer = i == 0 ? 0 : row / axis[i].extent;
      const uint32_t index = row - outer * axis[i].extent;
      found.floats += index * axis[i].stride * width();
      found.entries += axis[i].BlockOf(index) * axis[i].table_stride * sizeof(float);
      row = outer;
    }
    return found;
  }

  // Keeps `count` elements of an axis, from `first` on.
  constexpr void Narrow(int i, uint32_t first, uint32_t count) {
    floats += first * axis[i].stride * width();
    table += axis[i].BlockOf(first) * axis[i].table_stride * sizeof(float);
    axis[i].phase = (axis[i].phase + first) % axis[i].block;
    axis[i].extent = count;
  }

  uint64_t floats;  // It need not be aligned.
  uint64_t table;
  int axes;
  list::Type type;
  list::Type dtype;  // The checkpoint's. Each float is rounded to it first.
  Axis axis[list::kMaxAxes];
};

// A task's box, as codes that are made from floats and their blocks' factors.
struct Encoding {
  // They have the task's rows. Each begins at the box's first code, and runs to the end of the shard's row.
  Blocks blocks;
  codes::Arithmetic arithmetic;
  // If not 0, the task has one more axis than the blocks. Its last two are a row of packed codes, cut into
  // groups of this many elements.
  uint32_t tail;
};

// A task's box in a shard whose axes are each a run of digits, in a mixed radix. Each digit has a stride.
struct alignas(16) Arrangement {
  static constexpr int kMaxDigits = 24;

  // How many elements lie between the start of the shard and an index of the box, on account of that axis.
  constexpr int64_t Locate(int axis, uint32_t index) const {
    int64_t place = 0;
    uint32_t rest = offset[axis] + index;
    for (int digit = ends[axis]; digit-- > (axis == 0 ? 0 : ends[axis - 1]); rest /= extents[digit])
      place += rest % extents[digit] * strides[digit];
    return place;
  }

  int64_t strides[kMaxDigits];
  uint32_t extents[kMaxDigits];
  uint32_t offset[list::kMaxAxes];  // Of the box in the shard.
  uint8_t ends[list::kMaxAxes];     // Of each axis's digits, which are outermost first.
};

}  // namespace weightsync::executor
