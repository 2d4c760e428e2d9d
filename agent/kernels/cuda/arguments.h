#pragma once

#include <cstdint>

// What the host passes to kernels.cu. Addresses are on the device, and strides are in bytes.
namespace weightsync::cuda {

enum Kernel { kFingerprint, kCompare, kOffsets, kCompact, kPatch, kCopy };
inline constexpr const char* kKernelNames[] = {"Fingerprint", "Compare", "Offsets",
                                               "Compact",     "Patch",   "Copy"};

inline constexpr int kThreads = 256;
// What a thread loads at once.
inline constexpr int kVectorBytes = 16;
inline constexpr int kOuterAxes = 7;

// Fingerprint

// A thread's column keys serve this many rows.
inline constexpr int kRowsPerThread = 16;

struct KeyedAxis {
  int64_t extent;
  int64_t stride;
  int64_t origin;
  uint64_t seed;
};

// A block takes one tile: some rows and columns, at one index of every other axis.
struct Tiling {
  uint64_t address;
  int64_t columns;
  int64_t first_column;
  uint64_t column_seeds[2];
  uint32_t column_tiles;
  uint32_t row_tiles;
  uint32_t tiles;
  int32_t width;
  int32_t row_shift;  // A tile's row takes 2^row_shift threads.
  int32_t axes;       // All but the last. The first of them is the one along which the rows lie.
};

struct FingerprintJob {
  Tiling tiling;
  KeyedAxis axes[kOuterAxes];
};

// The grid's y is the job. `sums` start at zero.
struct FingerprintArguments {
  uint64_t jobs;
  uint64_t sums;
};

// The others walk two views of one extent, by the runs that are contiguous in both. Each run is cut into
// vectors, of which the last may be short, and a block takes a tile of consecutive vectors.

inline constexpr int kVectorsPerThread = 4;
inline constexpr int kTileVectors = kThreads * kVectorsPerThread;

struct Walk {
  uint64_t first;
  uint64_t second;
  int64_t run_bytes;
  int64_t run_vectors;
  int64_t vectors;
  int32_t width;
  int32_t axes;
  struct Axis {
    int64_t extent;
    int64_t first_stride;
    int64_t second_stride;
  } axis[kOuterAxes];  // Innermost first.
};

// For Compare, Offsets and Compact, which run in that order. The first view is the newer.
struct DiffArguments {
  Walk walk;
  int64_t tiles;
  uint64_t masks;   // A uint16_t for each vector of each tile, with a bit for each element that differs.
  uint64_t counts;  // A uint32_t for each tile. Offsets turns them into the sums of those before.
  uint64_t total;   // An int64_t.
  // Compact lists the changes, unless there are more than `limit`.
  int64_t limit;
  int64_t first_position;
  uint64_t positions;
  uint64_t differences;
};

// The element at each position of the first view becomes (element & kept) + difference * factor.
struct PatchArguments {
  Walk walk;
  int64_t count;
  uint64_t positions;
  uint64_t differences;
  uint64_t kept;
  uint64_t factor;
};

// Copy takes a Walk, and writes its first view.

}  // namespace weightsync::cuda
