// The device's kernels. The tests also compile this file for the CPU, where a block's threads run one after
// another. So threads meet only in a CUB collective, once in a kernel.

#include "agent/kernels/cuda/arguments.h"
#include "agent/kernels/cuda/lane_of.cuh"
#include "agent/kernels/keys.h"

#ifdef __CUDACC__
#include "agent/kernels/cuda/platform.cuh"
#endif

namespace weightsync::cuda {
namespace {

struct alignas(kVectorBytes) Vector {
  uint32_t words[4];
};

__device__ int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }

// The first `bytes` at any alignment, and then zeros.
__device__ __forceinline__ Vector LoadVector(uint64_t address, int bytes) {
  if (bytes == kVectorBytes && address % kVectorBytes == 0) return Load<Vector>(address);
  Vector vector = {};
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i) {
    if (i < bytes) vector.words[i / 4] |= uint32_t{Load<uint8_t>(address + i)} << (8 * (i % 4));
  }
  return vector;
}

__device__ __forceinline__ void StoreVector(uint64_t address, int bytes, const Vector& vector) {
  if (bytes == kVectorBytes && address % kVectorBytes == 0) return Store(address, vector);
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i) {
    if (i < bytes) Store(address + i, static_cast<uint8_t>(vector.words[i / 4] >> (8 * (i % 4))));
  }
}

// A thread keeps the keys of one vector of columns in registers, and goes down the rows.
template <int kWidth>
__device__ uint64_t SumColumns(const Tiling& tiling, const KeyedAxis& rows, uint64_t address, int64_t vector,
                               int64_t row, int row_step) {
  constexpr int kLanesPerElement = kWidth == 8 ? 2 : 1;
  constexpr int kLaneBytes = kWidth / kLanesPerElement;
  constexpr int kLanes = kVectorBytes / kLaneBytes;
  const int64_t column = vector * (kVectorBytes / kWidth);
  if (column >= tiling.columns || row >= rows.extent) return 0;
  const int bytes = static_cast<int>(Least(kVectorBytes, (tiling.columns - column) * kWidth));

  uint32_t keys[kLanes];
  uint64_t key_sum = 0;  // The share of the "+ 1" in (lane + 1) x key.
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto index = static_cast<uint32_t>(tiling.first_column + column + lane / kLanesPerElement);
    keys[lane] =
        lane * kLaneBytes < bytes ? ColumnKey(tiling.column_seeds[lane % kLanesPerElement], index) : 0;
    key_sum += keys[lane];
  }
  const auto weigh = [&](const Vector& loaded) {
    uint64_t sum = key_sum;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) sum += uint64_t{LaneOf<kLaneBytes>(loaded, lane)} * keys[lane];
    return sum;
  };

  address += vector * kVectorBytes + row * rows.stride;
  if (tiling.axes == 0) return weigh(LoadVector(address, bytes));
  const int64_t step = row_step * rows.stride;
  const uint64_t origin = rows.origin + row;
  uint64_t total = 0;
  int done = 0;
  // With no branch between them, four loads are in flight at once.
  if (bytes == kVectorBytes && (address | step) % kVectorBytes == 0) {
    for (; done < kRowsPerThread && row + (done + 3) * row_step < rows.extent; done += 4) {
      Vector loaded[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) loaded[i] = Load<Vector>(address + (done + i) * step);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        total += weigh(loaded[i]) * RowKey(rows.seed, origin + (done + i) * row_step);
    }
  }
  for (; done < kRowsPerThread && row + done * row_step < rows.extent; ++done)
    total += weigh(LoadVector(address + done * step, bytes)) * RowKey(rows.seed, origin + done * row_step);
  return total;
}

struct Spot {
  uint64_t first;
  uint64_t second;
  int bytes;  // Of the vector that begins here.
};

__device__ __forceinline__ Spot SpotOfVector(const Walk& walk, int64_t vector) {
  int64_t run = walk.axes == 0 ? 0 : vector / walk.run_vectors;
  const int64_t offset = (vector - run * walk.run_vectors) * kVectorBytes;
  Spot spot = {walk.first + offset, walk.second + offset,
               static_cast<int>(Least(kVectorBytes, walk.run_bytes - offset))};
  for (int i = 0; i < walk.axes; ++i) {
    const Walk::Axis axis = walk.axis[i];
    const int64_t index = i + 1 == walk.axes ? run : run % axis.extent;
    if (i + 1 < walk.axes) run /= axis.extent;
    spot.first += index * axis.first_stride;
    spot.second += index * axis.second_stride;
  }
  return spot;
}

// Neighbouring threads take neighbouring vectors, so that a warp's loads coalesce.
__device__ int64_t StripedVector(int turn) {
  return int64_t{blockIdx.x} * kTileVectors + turn * kThreads + threadIdx.x;
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kThreads) Fingerprint(const FingerprintArguments arguments) {
  const uint64_t job = arguments.jobs + uint64_t{blockIdx.y} * sizeof(FingerprintJob);
  const Tiling tiling = Load<Tiling>(job);
  if (blockIdx.x >= tiling.tiles) return;
  const auto axis = [&](int i) { return Load<KeyedAxis>(job + sizeof(Tiling) + i * sizeof(KeyedAxis)); };

  const uint32_t column_tile = blockIdx.x % tiling.column_tiles;
  const uint32_t row_tile = blockIdx.x / tiling.column_tiles % tiling.row_tiles;
  uint32_t rest = blockIdx.x / tiling.column_tiles / tiling.row_tiles;
  uint64_t address = tiling.address;
  uint64_t key = 1;
  for (int i = 1; i < tiling.axes; ++i) {
    const KeyedAxis outer = axis(i);
    const uint32_t index = rest % static_cast<uint32_t>(outer.extent);
    rest /= static_cast<uint32_t>(outer.extent);
    address += index * outer.stride;
    key *= RowKey(outer.seed, outer.origin + index);
  }

  const KeyedAxis rows = axis(0);
  const int row_step = kThreads >> tiling.row_shift;
  const int64_t vector =
      (int64_t{column_tile} << tiling.row_shift) + (threadIdx.x & ((1U << tiling.row_shift) - 1));
  const int64_t row = int64_t{row_tile} * row_step * kRowsPerThread + (threadIdx.x >> tiling.row_shift);
  const uint64_t own = tiling.width == 1   ? SumColumns<1>(tiling, rows, address, vector, row, row_step)
                       : tiling.width == 2 ? SumColumns<2>(tiling, rows, address, vector, row, row_step)
                       : tiling.width == 4 ? SumColumns<4>(tiling, rows, address, vector, row, row_step)
                                           : SumColumns<8>(tiling, rows, address, vector, row, row_step);

  using Reduce = cub::BlockReduce<uint64_t, kThreads>;
  __shared__ Reduce::TempStorage storage;
  const uint64_t sum = Reduce(storage).Sum(own);
  if (threadIdx.x == 0) AtomicAdd(arguments.sums + uint64_t{blockIdx.y} * sizeof(uint64_t), sum * key);
}

extern "C" __global__ void __launch_bounds__(kThreads) Copy(const __grid_constant__ Walk walk) {
  for (int turn = 0; turn < kVectorsPerThread && StripedVector(turn) < walk.vectors; ++turn) {
    const Spot spot = SpotOfVector(walk, StripedVector(turn));
    StoreVector(spot.first, spot.bytes, LoadVector(spot.second, spot.bytes));
  }
}

}  // namespace weightsync::cuda
