#pragma once

#include <cstdint>

// What the host passes to kernels.cu. Addresses are on the device, and strides are in bytes.
namespace weightsync::cuda {

enum Kernel { kFingerprint, kCopy };
inline constexpr const char* kKernelNames[] = {"Fingerprint", "Copy"};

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

// Copy writes the first of two views of one extent, by the runs that are contiguous in both. Each run is cut
// into vectors, of which the last may be short, and a block takes a tile of consecutive vectors.

inline constexpr int kVectorsPerThread = 4;
inline constexpr int kTileVectors = kThreads * kVectorsPerThread;

struct Walk {
  uint64_t first;
  uint64_t second;
  int64_t run_bytes;
  int64_t run_vectors;
  int64_t vectors;
  int32_t axes;
  struct Axis {
    int64_t extent;
    int64_t first_stride;
    int64_t second_stride;
  } axis[kOuterAxes];  // Innermost first.
};

}  // namespace weightsync::cuda
