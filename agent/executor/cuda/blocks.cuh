#pragma once

// A part of kernel.cu: measures blocks of floats, and makes codes from them.

#include <bit>
#include <cstddef>

#include "agent/executor/codes.h"
#include "agent/executor/cuda/elements.cuh"

namespace weightsync::executor::kernel {

// Calls `visit` for each of up to eight floats of a row, in order. It gives the float's rounded bits, and the
// address of its block's entry.
template <typename Visit>
__device__ __forceinline__ void ForEachFloat(const Blocks& blocks, const Blocks::Row& row, uint32_t column,
                                             uint32_t count, const Visit& visit) {
  const Blocks::Axis& axis = blocks.columns();
  const int width = blocks.width();
  uint64_t address = row.floats + column * axis.stride * width;
  uint64_t entry = row.entries + axis.BlockOf(column) * axis.table_stride * sizeof(float);
  uint32_t left = axis.block - (axis.phase + column) % axis.block;  // In the block.
  if (count == 8 && left >= 8 && axis.stride == 1 && width <= 4 && address % kVectorBytes == 0) {
    const Vector first = LoadWhole(address);
    const Vector second = width == 4 ? LoadWhole(address + kVectorBytes) : first;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t bits = width == 2 ? LaneOf<2>(first, i)
                            : i < 4    ? first.words[i % 4]
                                       : second.words[i % 4];
      visit(codes::Rounded(bits, blocks.type, blocks.dtype), entry);
    }
    return;
  }
#pragma unroll 1
  for (uint32_t i = 0; i < count; ++i, address += axis.stride * width) {
    visit(codes::Rounded(LoadBits(address, width), blocks.type, blocks.dtype), entry);
    if (--left > 0) continue;
    left = axis.block;
    entry += axis.table_stride * sizeof(float);
  }
}

// At most a vector of a row's packed elements, from `first` on.
__device__ __forceinline__ Vector EncodeElements(const Encoding& encoding, uint32_t row, uint32_t first,
                                                 int count) {
  const Blocks& blocks = encoding.blocks;
  const Blocks::Row floats = blocks.RowAt(row);
  const uint32_t bits = codes::BitsOf(encoding.arithmetic.code),
                 packing = codes::PackingOf(encoding.arithmetic.code);
  const uint32_t begin = first * packing, end = Least(begin + count * packing, blocks.columns().extent);
  uint64_t low = 0, high = 0, loaded = 0;
  float factor = 0;
#pragma unroll 1
  for (uint32_t column = begin; column < end; column += 8) {
    uint64_t packed = 0;
    uint32_t shift = 0;
    ForEachFloat(blocks, floats, column, Least(8, end - column), [&](uint32_t value, uint64_t entry) {
      if (entry != loaded) factor = Load<float>(loaded = entry);
      packed |=
          uint64_t{codes::Encode(std::bit_cast<float>(value), factor, encoding.arithmetic, blocks.dtype)}
          << shift;
      shift += bits;
    });
    const uint32_t at = (column - begin) * bits;
    low |= at < 64 ? packed << at : 0;
    high |= at < 64 ? 0 : packed << (at - 64);
  }
  return VectorOf(low, high);
}

// A block's shared memory, when it measures or clears.
struct BlocksTile {
  BlocksJob job;
  Span rows;
  Span columns;
};

__device__ __forceinline__ void FindTile(const Arguments& arguments, BlocksTile& tile) {
  uint32_t job = 0;  // The last that begins at or before this tile.
  for (uint32_t end = arguments.job_count; end - job > 1;) {
    const uint32_t middle = job + (end - job) / 2;
    const auto first =
        Load<uint32_t>(arguments.jobs + middle * sizeof(BlocksJob) + offsetof(BlocksJob, first_tile));
    job = first <= blockIdx.x ? middle : job;
    end = first <= blockIdx.x ? end : middle;
  }
  tile.job = Load<BlocksJob>(arguments.jobs + job * sizeof(BlocksJob));
  const uint32_t number = blockIdx.x - tile.job.first_tile;
  const uint32_t row = number / tile.job.tiles_across() * tile.job.tile_rows();
  const uint32_t column = number % tile.job.tiles_across() * BlocksJob::kTileColumns;
  tile.rows = {row, Least(tile.job.tile_rows(), tile.job.blocks.rows() - row)};
  tile.columns = {column, Least(BlocksJob::kTileColumns, tile.job.blocks.columns().extent - column)};
}

__device__ __forceinline__ void Clear(const BlocksTile& tile, uint32_t thread) {
  const Blocks& entries = tile.job.blocks;
  for (uint32_t i = thread; i < tile.rows.count * tile.columns.count; i += kThreads) {
    const uint32_t row = tile.rows.first + i / tile.columns.count,
                   column = tile.columns.first + i % tile.columns.count;
    Store(entries.RowAt(row).entries + column * entries.columns().table_stride * sizeof(float), uint32_t{0});
  }
}

// A thread goes down eight columns, and adds to the table when it leaves a block. Sizes order as their bits
// do.
__device__ __forceinline__ void Measure(const BlocksTile& tile, uint32_t thread) {
  const uint32_t across = (tile.columns.count + 7) / 8, step = kThreads / across;
  if (thread / across >= step) return;
  const uint32_t column = thread % across * 8;
  uint64_t present = 0;
  uint32_t largest = 0;
  for (uint32_t row = thread / across; row < tile.rows.count; row += step) {
    ForEachFloat(tile.job.blocks, tile.job.blocks.RowAt(tile.rows.first + row), tile.columns.first + column,
                 Least(8, tile.columns.count - column), [&](uint32_t value, uint64_t entry) {
                   if (entry != present) {
                     if (largest != 0) cuda::AtomicMax(present, largest);
                     present = entry;
                     largest = 0;
                   }
                   const uint32_t size = value & 0x7fffffff;
                   largest = size > largest ? size : largest;
                 });
  }
  if (largest != 0) cuda::AtomicMax(present, largest);
}

__device__ __forceinline__ void RunBlocksTile(const Arguments& arguments) {
  __shared__ BlocksTile tile;
  Phase([&](uint32_t thread) {
    if (thread == 0) FindTile(arguments, tile);
  });
  if (arguments.work == Work::kClear) Phase([&](uint32_t thread) { Clear(tile, thread); });
  if (arguments.work == Work::kMeasure) Phase([&](uint32_t thread) { Measure(tile, thread); });
}

}  // namespace weightsync::executor::kernel
