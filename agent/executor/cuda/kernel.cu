// The one kernel of ranks and agents. A block does one tile, in phases, and never waits for another block.
// The tests also compile this file for the CPU, where a phase is a loop over the threads. So a thread keeps
// nothing from one phase to the next, and the code between phases only reads.

#include <cstddef>

#include "agent/executor/cast.h"
#include "agent/executor/cuda/blocks.cuh"
#include "agent/executor/cuda/elements.cuh"
#include "agent/executor/cuda/table.h"
#include "agent/kernels/keys.h"

namespace weightsync::executor::kernel {
namespace {

struct Row {
  // From the job's first element to the tile's first in this row, in elements. In an arranged box, from
  // the shard's first, and with nothing for the column.
  int64_t box;
  int64_t data;
  uint64_t key;
};

// A block's shared memory.
struct Block {
  Job job;
  Tile tile;
  Encoding encoding;
  Arrangement arrangement;
  uint64_t outcome;
  uint32_t vector_elements;
  uint32_t row_vectors;
  uint32_t vectors;
  uint32_t groups;  // Of an encoded box: how many of its rows make a row of floats.
  Row rows[kTileRows];
  // For kDiff and kMarked: for each vector, a bit for each element to list.
  uint16_t masks[kTileVectors];
  // Each thread counts a run of masks. This is how many bits are set before its run.
  uint32_t before[kThreads];
};

// Of the box, in the listed type.
__device__ __forceinline__ uint64_t LoadElement(const Job& job, int64_t element) {
  const uint64_t bits = LoadBits(job.box + element * job.box_width, job.box_width);
  return job.type == job.box_type ? bits : cast::Cast(bits, job.box_type, job.type);
}

template <Type kTo>
__device__ __forceinline__ Vector LoadNarrowed(uint64_t address) {
  const auto pair = [](uint32_t low, uint32_t high) {
    return static_cast<uint32_t>(cast::Cast(low, Type::kFloat32, kTo) | cast::Cast(high, Type::kFloat32, kTo)
                                                                            << 16);
  };
  const Vector a = LoadWhole(address);
  const Vector b = LoadWhole(address + kVectorBytes);
  return {pair(a.words[0], a.words[1]), pair(a.words[2], a.words[3]), pair(b.words[0], b.words[1]),
          pair(b.words[2], b.words[3])};
}

template <int kWidth>
__device__ __forceinline__ Vector LoadBox(const Job& job, int64_t element, int count) {
  const uint64_t address = job.box + element * job.box_width;
  if (IsOneAccess(address, job.box_stride, count, kWidth)) {
    if (job.type == job.box_type) return LoadWhole(address);
    if (kWidth == 2 && job.box_type == Type::kFloat32) {
      return job.type == Type::kBfloat16 ? LoadNarrowed<Type::kBfloat16>(address)
                                         : LoadNarrowed<Type::kFloat16>(address);
    }
  }
  return Gather(count, kWidth, [&](int i) { return LoadElement(job, element + i * job.box_stride); });
}

// What is asked of a vector. Each mask has a bit for each element.

template <int kWidth>
constexpr int kLaneBytesOf = kWidth == 8 ? 4 : kWidth;

template <int kWidth>
__device__ __forceinline__ uint32_t DifferingMask(const Vector& a, const Vector& b) {
  constexpr int kLaneBytes = kLaneBytesOf<kWidth>;
  uint32_t mask = 0;
#pragma unroll
  for (int lane = 0; lane < kVectorBytes / kLaneBytes; ++lane)
    mask |= uint32_t{LaneOf<kLaneBytes>(a, lane) != LaneOf<kLaneBytes>(b, lane)}
            << (lane * kLaneBytes / kWidth);
  return mask;
}

// An element may hold several numbers, as a complex one does.
template <int kWidth, int kNumberBytes>
__device__ __forceinline__ uint32_t SpecialMask(const Job& job, const Vector& vector) {
  constexpr int kLaneBytes = kLaneBytesOf<kNumberBytes>;
  constexpr int kLanesPerNumber = kNumberBytes / kLaneBytes;
  uint32_t mask = 0;
#pragma unroll
  for (int lane = kLanesPerNumber - 1; lane < kVectorBytes / kLaneBytes; lane += kLanesPerNumber) {
    const bool special = (LaneOf<kLaneBytes>(vector, lane) & job.special_mask) == job.special;
    mask |= uint32_t{special} << (lane * kLaneBytes / kWidth);
  }
  return mask;
}

template <int kWidth>
__device__ __forceinline__ uint32_t NonFiniteMask(const Job& job, const Vector& vector, int count) {
  const uint32_t mask = job.screen_width == 1   ? SpecialMask<kWidth, 1>(job, vector)
                        : job.screen_width == 2 ? SpecialMask<kWidth, 2>(job, vector)
                        : job.screen_width == 4 ? SpecialMask<kWidth, 4>(job, vector)
                                                : SpecialMask<kWidth, 8>(job, vector);
  return mask & ((1U << count) - 1);
}

__device__ __forceinline__ uint32_t MarkedMask(const Job& job, int64_t element, int count) {
  if (job.marks == 0) return 0;
  const int64_t first = job.first_mark + element;
  uint32_t mask = 0;
  if (job.box_stride == 1) {
    const auto skipped = static_cast<int>(first & 7);
#pragma unroll 1
    for (int i = 0; 8 * i < skipped + count; ++i)
      mask |= uint32_t{Load<uint8_t>(job.marks + (first >> 3) + i)} << (8 * i);
    return (mask >> skipped) & ((1U << count) - 1);
  }
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const int64_t bit = first + i * job.box_stride;
    mask |= (Load<uint8_t>(job.marks + (bit >> 3)) >> (bit & 7) & 1U) << i;
  }
  return mask;
}

// The keys of one vector of columns. They cost more than the rest of a fingerprint, so they serve many rows.
template <int kWidth>
class ColumnKeys {
 public:
  __device__ __forceinline__ void Make(const Job& job, uint32_t column, int count) {
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const int i = lane / kLanesPerElement;
      const uint64_t seed = job.column_seeds[lane % kLanesPerElement];
      keys_[lane] = i < count ? kernels::ColumnKey(seed, job.column_origin + column + i) : 0;
      sum_ += keys_[lane];
    }
  }

  // The sum of (lane + 1) x key.
  __device__ __forceinline__ uint64_t KeyedSum(const Vector& vector) const {
    uint64_t sum = sum_;
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) sum += uint64_t{LaneOf<kLaneBytes>(vector, lane)} * keys_[lane];
    return sum;
  }

 private:
  static constexpr int kLaneBytes = kLaneBytesOf<kWidth>;
  static constexpr int kLanesPerElement = kWidth / kLaneBytes;
  static constexpr int kLanes = kVectorBytes / kLaneBytes;

  uint32_t keys_[kLanes] = {};
  uint64_t sum_ = 0;
};

// The phases. In them, rows and columns count from the tile's first.

__device__ __forceinline__ uint32_t PositionOf(const Block& block, uint32_t row, uint32_t column) {
  return (block.tile.rows.first + row) * block.job.columns + block.tile.columns.first + column;
}

__device__ __forceinline__ int64_t ElementAt(const Block& block, uint32_t row, uint32_t column) {
  if (block.job.source == Source::kArranged)
    return block.rows[row].box + block.arrangement.Locate(block.job.axes, block.tile.columns.first + column);
  return block.rows[row].box + column * block.job.box_stride;
}

// `count` elements of a box that is not strided. It is large, so it is compiled once.
__device__ __noinline__ Vector LoadFromSource(const Block& block, uint32_t row, uint32_t column, int count) {
  const Job& job = block.job;
  if (job.source == Source::kArranged)
    return Gather(count, job.width,
                  [&](int i) { return LoadElement(job, ElementAt(block, row, column + i)); });
  row += block.tile.rows.first;
  column += block.tile.columns.first;
  return EncodeElements(block.encoding, row / block.groups, row % block.groups * block.encoding.tail + column,
                        count);
}

__device__ __forceinline__ uint64_t DataAt(const Block& block, uint32_t row, uint32_t column) {
  return block.job.data + (block.rows[row].data + column) * block.job.width;
}

__device__ __forceinline__ void LoadTile(Block& block, const Arguments& arguments, uint64_t tile) {
  block.tile = Load<Tile>(tile);
  block.job = Load<Job>(arguments.jobs + uint64_t{block.tile.job} * sizeof(Job));
  block.outcome = arguments.outcomes + uint64_t{block.tile.job} * sizeof(Outcome);
  block.vector_elements = kVectorBytes / block.job.width;
  block.row_vectors = (block.tile.columns.count + block.vector_elements - 1) / block.vector_elements;
  block.vectors = block.tile.rows.count * block.row_vectors;
  const uint64_t axes = arguments.axes + uint64_t{block.job.first_axis} * sizeof(Axis);
  const uint64_t source = axes + block.job.axes * sizeof(Axis);
  if (block.job.source == Source::kArranged) block.arrangement = Load<Arrangement>(source);
  if (block.job.source == Source::kEncoded) {
    block.encoding = Load<Encoding>(source);
    block.groups = block.encoding.tail == 0 ? 1 : Load<Axis>(axes).extent;
  }
}

__device__ __forceinline__ void FindRows(Block& block, uint64_t axes, uint32_t thread) {
  const Job& job = block.job;
  for (uint32_t row = thread; row < block.tile.rows.count; row += kThreads) {
    const bool arranged = job.source == Source::kArranged;
    Row found = {arranged ? 0 : block.tile.columns.first * job.box_stride, block.tile.columns.first, 1};
    uint32_t rest = block.tile.rows.first + row;
#pragma unroll 1
    for (uint32_t i = 0; i < job.axes; ++i) {
      const Axis axis = Load<Axis>(axes + uint64_t{job.first_axis + i} * sizeof(Axis));
      const uint32_t index = rest % axis.extent;
      rest /= axis.extent;
      found.box += arranged ? block.arrangement.Locate(job.axes - 1 - i, index) : index * axis.box_stride;
      found.data += index * axis.data_stride;
      found.key *= kernels::RowKey(axis.seed, uint64_t{axis.origin} + index);
    }
    block.rows[row] = found;
  }
}

__device__ __forceinline__ void Write(const Block& block, uint32_t thread) {
  const Job& job = block.job;
  for (uint32_t vector = thread; vector < block.vectors; vector += kThreads) {
    const uint32_t row = vector / block.row_vectors;
    const uint32_t column = vector % block.row_vectors * block.vector_elements;
    const auto count = static_cast<int>(Least(block.vector_elements, block.tile.columns.count - column));
    const Vector data = LoadData(DataAt(block, row, column), count, job.width);
    if (job.source == Source::kArranged) {
      Scatter(count, job.width, data,
              [&](int i) { return job.box + ElementAt(block, row, column + i) * job.width; });
    } else {
      StoreVector(job.box + ElementAt(block, row, column) * job.width, job.box_stride, count, job.width,
                  data);
    }
  }
}

__device__ __forceinline__ void Patch(const Block& block, uint32_t thread) {
  const Job& job = block.job;
  const Tile& tile = block.tile;
  for (uint32_t i = thread; i < tile.changes.count; i += kThreads) {
    const uint64_t change = tile.changes.first + i;
    const uint32_t index =
        Load<uint32_t>(job.positions + change * sizeof(uint32_t)) - PositionOf(block, 0, 0);
    uint64_t bits = LoadBits(job.values + change * job.width, job.width);
    // The positions were checked, but they lie in memory that another process can write.
    if (index >= tile.rows.count * tile.columns.count) continue;
    const uint64_t address =
        job.box + ElementAt(block, index / tile.columns.count, index % tile.columns.count) * job.width;
    if (job.op == Op::kAdd) bits += LoadBits(address, job.width);
    StoreBits(address, job.width, bits);
  }
}

// A thread's position as it goes down the rows of one vector of columns.
struct ColumnWalk {
  uint32_t column;
  int count;
  uint32_t row;
  uint32_t step;
};

// Fingerprints as many rows as it can four at a time. With no branch between them, four loads are in flight
// at once, which the device's own memory needs in order to be kept busy.
template <int kWidth>
__device__ __forceinline__ uint64_t SumByFours(const Block& block, const ColumnKeys<kWidth>& keys,
                                               ColumnWalk& walk) {
  uint64_t sum = 0;
  for (; walk.row + 3 * walk.step < block.tile.rows.count; walk.row += 4 * walk.step) {
    uint64_t at[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      at[i] = block.job.box + (block.rows[walk.row + i * walk.step].box + walk.column) * kWidth;
    if (!IsOneAccess(at[0] | at[1] | at[2] | at[3], block.job.box_stride, walk.count, kWidth)) break;
    Vector loaded[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) loaded[i] = LoadWhole(at[i]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += keys.KeyedSum(loaded[i]) * block.rows[walk.row + i * walk.step].key;
  }
  return sum;
}

// Does every part of the op that only reads the box. Neighbouring threads take neighbouring vectors, so that
// loads coalesce.
template <int kWidth, bool kStrided>
__device__ __forceinline__ void Scan(Block& block, uint32_t thread) {
  constexpr uint32_t kElements = kVectorBytes / kWidth;
  const Job& job = block.job;
  const bool screens = job.screen_width != 0;
  const bool loads = job.op != Op::kMarked || job.keyed || screens;
  const bool only_sums =
      kStrided && job.op != Op::kRead && !list::Lists(job.op) && !screens && job.type == job.box_type;
  uint32_t shift = 0;  // A row takes 2^shift threads.
  while ((1U << shift) < Least(block.row_vectors, kThreads)) ++shift;

  uint64_t sum = 0;
  uint32_t non_finite = list::kAllFinite;
  for (uint32_t vector = thread % (1U << shift); vector < block.row_vectors; vector += kThreads) {
    const uint32_t column = vector * kElements;
    const auto count = static_cast<int>(Least(kElements, block.tile.columns.count - column));
    ColumnWalk walk = {column, count, thread >> shift, uint32_t{kThreads} >> shift};
    if (walk.row >= block.tile.rows.count) break;
    ColumnKeys<kWidth> keys;
    if (job.keyed) keys.Make(job, block.tile.columns.first + column, count);
    if (only_sums) sum += SumByFours(block, keys, walk);

    for (uint32_t row = walk.row; row < block.tile.rows.count; row += walk.step) {
      const int64_t element = block.rows[row].box + column * job.box_stride;
      const Vector now = !loads     ? Vector{}
                         : kStrided ? LoadBox<kWidth>(job, element, count)
                                    : LoadFromSource(block, row, column, count);
      if (job.op == Op::kRead) StoreVector(DataAt(block, row, column), 1, count, kWidth, now);
      if (list::Lists(job.op)) {
        block.masks[row * block.row_vectors + vector] = static_cast<uint16_t>(
            job.op == Op::kDiff
                ? DifferingMask<kWidth>(now, LoadData(DataAt(block, row, column), count, kWidth))
                : MarkedMask(job, element, count));
      }
      if (job.keyed) sum += keys.KeyedSum(now) * block.rows[row].key;
      if (const uint32_t mask = screens ? NonFiniteMask<kWidth>(job, now, count) : 0; mask != 0)
        non_finite = Least(non_finite, PositionOf(block, row, column + __ffsll(mask) - 1));
    }
  }
  if (non_finite != list::kAllFinite)
    cuda::AtomicMin(block.outcome + offsetof(Outcome, non_finite), non_finite);
  if (job.keyed) cuda::AddFromEveryThread(block.outcome + offsetof(Outcome, fingerprint), sum);
}

// Strided boxes have loops of their own, whose registers no call disturbs.
template <bool kStrided>
__device__ __forceinline__ void ScanAnyWidth(Block& block) {
  const Job& job = block.job;
  if (job.width == 1) Phase([&](uint32_t thread) { Scan<1, kStrided>(block, thread); });
  if (job.width == 2) Phase([&](uint32_t thread) { Scan<2, kStrided>(block, thread); });
  if (job.width == 4) Phase([&](uint32_t thread) { Scan<4, kStrided>(block, thread); });
  if (job.width == 8) Phase([&](uint32_t thread) { Scan<8, kStrided>(block, thread); });
}

__device__ __forceinline__ uint32_t MasksPerThread(const Block& block) {
  return (block.vectors + kThreads - 1) / kThreads;
}

__device__ __forceinline__ void CountMasks(Block& block, uint32_t thread) {
  const uint32_t run = MasksPerThread(block);
  uint32_t count = 0;
  for (uint32_t i = thread * run; i < Least((thread + 1) * run, block.vectors); ++i)
    count += __popc(block.masks[i]);
  block.before[thread] = count;
}

__device__ __forceinline__ void TakeRoom(Block& block, uint64_t tile) {
  uint32_t count = 0;
  for (uint32_t& before : block.before) {
    const uint32_t own = before;
    before = count;
    count += own;
  }
  block.tile.changes = {cuda::FetchAndAdd(block.outcome + offsetof(Outcome, count), count), count};
  Store(tile + offsetof(Tile, changes), block.tile.changes);
}

// Neighbouring threads take neighbouring changes, so that the stores cross the bus in few transactions.
__device__ __forceinline__ void ListChanges(const Block& block, uint32_t thread) {
  const Job& job = block.job;
  for (uint32_t i = thread; i < block.tile.changes.count; i += kThreads) {
    uint32_t counter = 0;  // The last thread with at most i bits before its run.
    for (uint32_t step = kThreads / 2; step > 0; step /= 2)
      counter += block.before[counter + step] <= i ? step : 0;
    uint32_t vector = counter * MasksPerThread(block);
    auto skip = static_cast<int>(i - block.before[counter]);
    for (; skip >= __popc(block.masks[vector]); ++vector) skip -= __popc(block.masks[vector]);
    uint32_t mask = block.masks[vector];
    for (; skip > 0; --skip) mask &= mask - 1;

    const uint32_t row = vector / block.row_vectors;
    const uint32_t column = vector % block.row_vectors * block.vector_elements + __ffsll(mask) - 1;
    const uint64_t change = block.tile.changes.first + i;
    Store(job.positions + change * sizeof(uint32_t), PositionOf(block, row, column));
    StoreBits(job.values + change * job.width, job.width,
              job.source == Source::kEncoded ? LoadFromSource(block, row, column, 1).words[0]
                                             : LoadElement(job, ElementAt(block, row, column)));
  }
}

}  // namespace

// Four blocks to a multiprocessor leave each thread 64 registers, which the steps on strided boxes fit in.
extern "C" __global__ void __launch_bounds__(kThreads, 4) RunTiles(const Arguments arguments) {
  if (arguments.work != Work::kSteps) return RunBlocksTile(arguments);
  __shared__ Block block;
  const Job& job = block.job;
  const uint64_t tile = arguments.tiles + uint64_t{blockIdx.x} * sizeof(Tile);
  Phase([&](uint32_t thread) {
    if (thread == 0) LoadTile(block, arguments, tile);
  });
  Phase([&](uint32_t thread) { FindRows(block, arguments.axes, thread); });

  // Stores have a phase of their own, so that the fingerprint is of what is loaded back from the tensor.
  if (job.op == Op::kWrite) Phase([&](uint32_t thread) { Write(block, thread); });
  if (list::Patches(job.op)) Phase([&](uint32_t thread) { Patch(block, thread); });
  if (job.op != Op::kRead && !list::Lists(job.op) && !job.keyed && job.screen_width == 0) return;

  if (job.source == Source::kStrided) ScanAnyWidth<true>(block);
  if (job.source != Source::kStrided) ScanAnyWidth<false>(block);
  if (!list::Lists(job.op)) return;

  Phase([&](uint32_t thread) { CountMasks(block, thread); });
  Phase([&](uint32_t thread) {
    if (thread == 0) TakeRoom(block, tile);
  });
  if (block.tile.changes.first + block.tile.changes.count > job.room) return;
  Phase([&](uint32_t thread) { ListChanges(block, thread); });
}

}  // namespace weightsync::executor::kernel
