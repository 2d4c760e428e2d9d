#pragma once

#include <cstdint>

#include "agent/executor/list.h"
#include "agent/executor/sources.h"

// What the host passes to kernel.cu. Addresses are the device's, and strides are in elements.
namespace weightsync::executor::kernel {

inline constexpr char kName[] = "RunTiles";
// kernel.cu as nvcc compiled it. Null in a build without CUDA, which opens no device.
const void* Fatbin();

inline constexpr int kThreads = 256;
// A thread takes this much of a row at once, counted in the listed type. A row's last vector may be short.
inline constexpr int kVectorBytes = 16;
// The most that a tile has. A block keeps a little shared memory for each.
inline constexpr int kTileVectors = 8192;
inline constexpr int kTileRows = 512;

// An arranged job's axes are followed by its Arrangement, and an encoded one's by its Encoding.
enum class Source : uint8_t { kStrided, kArranged, kEncoded };

// A task, seen as rows that lie along its last axis.
struct alignas(16) Job {
  uint64_t box;
  int64_t box_stride;  // Along a row.
  uint64_t data;
  uint64_t positions;
  uint64_t values;
  uint64_t marks;
  int64_t first_mark;
  uint64_t column_seeds[2];
  uint32_t column_origin;
  uint32_t columns;
  uint32_t room;
  uint32_t special_mask;
  uint32_t special;
  uint32_t first_axis;  // Among the table's axes.
  uint8_t axes;         // All but the last.
  list::Op op;
  list::Type box_type;
  list::Type type;
  uint8_t box_width;
  uint8_t width;
  uint8_t screen_width;
  bool keyed;
  Source source;
};

// A job's axes are innermost first.
struct alignas(16) Axis {
  int64_t box_stride;
  int64_t data_stride;
  uint64_t seed;
  uint32_t origin;
  uint32_t extent;
};

struct alignas(8) Span {
  uint32_t first;
  uint32_t count;
};

// One block's work. It is whole rows or a part of one row, so its elements are consecutive in row-major
// order.
struct alignas(16) Tile {
  uint32_t job;
  Span rows;
  Span columns;
  // The tile's range of the job's positions and values. For a patch, the host sets it. For kDiff and kMarked,
  // tiles claim ranges in the order in which they finish, and each records its own here.
  Span changes;
};

// One for each job. The tiles add theirs to it.
struct Outcome {
  uint64_t fingerprint;
  uint32_t count;
  uint32_t non_finite;
};

// A box to measure, or the entries of a table to clear. Its tiles are numbered row by row.
struct alignas(16) BlocksJob {
  // A thread takes eight columns at once.
  static constexpr uint32_t kTileColumns = 8 * kThreads;
  static constexpr uint32_t kTileElements = 64 << 10;

  constexpr uint32_t tiles_across() const {
    return (blocks.columns().extent + kTileColumns - 1) / kTileColumns;
  }
  constexpr uint32_t tile_rows() const {
    return kTileElements / (tiles_across() > 1 ? kTileColumns : (blocks.columns().extent + 7) / 8 * 8);
  }

  Blocks blocks;
  uint32_t first_tile;
};

enum class Work : uint32_t { kSteps, kClear, kMeasure };

// For steps, the grid has a block for each of `tiles`. Other work has only `jobs`, which are then BlocksJobs,
// and `job_count`.
struct Arguments {
  uint64_t outcomes;
  uint64_t tiles;
  uint64_t jobs;
  uint64_t axes;
  Work work;
  uint32_t job_count;
};

}  // namespace weightsync::executor::kernel
