// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_FINGERPRINT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_FINGERPRINT_INL_H_
#undef WEIGHTSYNC_FINGERPRINT_INL_H_
#else
#define WEIGHTSYNC_FINGERPRINT_INL_H_
#endif

#include <algorithm>
#include <array>
#include <type_traits>

#include "agent/kernels/elements.h"
#include "agent/kernels/keys.h"
#include "agent/tensor/view.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// The column keys of some consecutive lanes of a row, few enough to stay in L1 while the rows stream by.
struct Tile {
  static constexpr int64_t kMaxLanes = 4096;

  HWY_ALIGN_MAX uint32_t keys[kMaxLanes + 1];  // A load of the odd ones reads one more, and does not use it.
  int64_t lanes;
  // The share of the "+ 1" in (lane + 1) x key, which is the same for every row.
  uint64_t key_sum;
};

// Rows that differ in their index on one axis only.
struct Rows {
  const std::byte* data;
  int64_t count;
  int64_t stride;  // In bytes.
  uint64_t seed;
  int64_t origin;
};

// Plain loops, which the compiler vectorises for each target, so that the key has one definition.
template <int kLanesPerElement>
void FillTile(uint64_t salt, size_t axis, uint32_t first_column, uint32_t columns, Tile& tile) {
  const uint64_t low_seed = AxisSeed(salt, axis, 0);
  const uint64_t high_seed = AxisSeed(salt, axis, 1);
  uint32_t* key = tile.keys;
  for (uint32_t i = 0; i < columns; ++i) {
    *key++ = ColumnKey(low_seed, first_column + i);
    if constexpr (kLanesPerElement == 2) *key++ = ColumnKey(high_seed, first_column + i);
  }
  tile.lanes = key - tile.keys;
  uint64_t sum = 0;
  for (int64_t i = 0; i < tile.lanes; ++i) sum += tile.keys[i];
  tile.key_sum = sum;
}

#if HWY_TARGET != HWY_SCALAR
using Tag32 = hn::ScalableTag<uint32_t>;
using Tag64 = hn::Repartition<uint64_t, Tag32>;

// Moves the odd lanes to where MulEven reads them.
HWY_INLINE hn::Vec<Tag32> OddLanes(hn::Vec<Tag32> lanes) {
  return hn::BitCast(Tag32(), hn::ShiftRight<32>(hn::BitCast(Tag64(), lanes)));
}

// Adds the products of a vector of the lanes of `row`, from `index` on, with their keys.
template <typename Lane>
HWY_INLINE void MultiplyAdd(const std::byte* row, int64_t index, const Tile& tile, hn::Vec<Tag64>& sum) {
  const hn::Rebind<Lane, Tag32> narrow;
  // Loaded as bytes, because a misaligned pointer to Lane would be undefined behaviour.
  const hn::Repartition<uint8_t, decltype(narrow)> bytes;
  const auto* from = reinterpret_cast<const uint8_t*>(row) + index * sizeof(Lane);
  hn::Vec<Tag32> lanes;
  if constexpr (sizeof(Lane) == 4) {
    lanes = hn::BitCast(narrow, hn::LoadU(bytes, from));
  } else {
    lanes = hn::PromoteTo(Tag32(), hn::BitCast(narrow, hn::LoadU(bytes, from)));
  }
  const auto even = hn::MulEven(lanes, hn::Load(Tag32(), tile.keys + index));
  sum = hn::Add(sum, hn::Add(even, hn::MulEven(OddLanes(lanes), hn::LoadU(Tag32(), tile.keys + index + 1))));
}

HWY_INLINE uint64_t Total(hn::Vec<Tag64> sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // GCC's 512-bit reduction adds signed numbers, whose overflow is undefined.
  const hn::Half<Tag64> half;
  return hn::GetLane(hn::SumOfLanes(half, hn::Add(hn::LowerHalf(half, sum), hn::UpperHalf(half, sum))));
#else
  return hn::GetLane(hn::SumOfLanes(Tag64(), sum));
#endif
}
#endif

// The sum of (lane + 1) x column key for each of one or four rows. Four share every load of keys.
template <typename Lane, size_t kRows>
HWY_INLINE std::array<uint64_t, kRows> SumRows(const Tile& tile, const std::byte* row, int64_t apart) {
  std::array<uint64_t, kRows> sums{};
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  const int64_t step = hn::Lanes(Tag32());
  if (tile.lanes >= step) {
    // Not an array, because SVE's vectors have no size at compile time.
    auto sum0 = hn::Zero(Tag64()), sum1 = sum0, sum2 = sum0, sum3 = sum0;
    for (; i + step <= tile.lanes; i += step) {
      MultiplyAdd<Lane>(row, i, tile, sum0);
      if constexpr (kRows == 4) {
        MultiplyAdd<Lane>(row + apart, i, tile, sum1);
        MultiplyAdd<Lane>(row + 2 * apart, i, tile, sum2);
        MultiplyAdd<Lane>(row + 3 * apart, i, tile, sum3);
      }
    }
    if constexpr (kRows == 4) {
      sums = {Total(sum0), Total(sum1), Total(sum2), Total(sum3)};
    } else {
      sums = {Total(sum0)};
    }
  }
#endif
  for (; i < tile.lanes; ++i) {
    for (int64_t r = 0; r < int64_t{kRows}; ++r) {
      sums[r] += uint64_t{LoadElement<Lane>(row + r * apart, i)} * tile.keys[i];
    }
  }
  for (uint64_t& sum : sums) sum += tile.key_sum;
  return sums;
}

// The same for one row that is in cache. Meanwhile it prefetches kAhead times as many bytes from `upcoming`.
template <typename Lane, int kAhead>
HWY_INLINE uint64_t SumRow(const Tile& tile, const std::byte* row,
                           [[maybe_unused]] const std::byte* upcoming) {
  uint64_t sum = tile.key_sum;
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  constexpr int64_t kLine = 64;
  constexpr int64_t kGroup = std::max<int64_t>(32, kLine / sizeof(Lane));  // Lanes between prefetches.
  const int64_t step = hn::Lanes(Tag32());
  auto sums = hn::Zero(Tag64());
  for (; kGroup % step == 0 && i + kGroup <= tile.lanes; i += kGroup) {
    for (size_t byte = 0; byte < kGroup * sizeof(Lane) * kAhead; byte += kLine)
      __builtin_prefetch(upcoming + i * sizeof(Lane) * kAhead + byte);
    for (int64_t j = 0; j < kGroup; j += step) MultiplyAdd<Lane>(row, i + j, tile, sums);
  }
  for (; i + step <= tile.lanes; i += step) MultiplyAdd<Lane>(row, i, tile, sums);
  sum += Total(sums);
#endif
  for (; i < tile.lanes; ++i) sum += uint64_t{LoadElement<Lane>(row, i)} * tile.keys[i];
  return sum;
}

template <typename Lane>
uint64_t SumKeyedRows(const Tile& tile, const Rows& rows) {
  // One row from each quarter: the hardware prefetcher follows four long streams better than short ones.
  const int64_t quarter = rows.count / 4;
  uint64_t total = 0;
  for (int64_t row = 0; row < quarter; ++row) {
    const auto sums = SumRows<Lane, 4>(tile, rows.data + row * rows.stride, quarter * rows.stride);
    for (int r = 0; r < 4; ++r) total += sums[r] * RowKey(rows.seed, rows.origin + row + r * quarter);
  }
  for (int64_t row = 4 * quarter; row < rows.count; ++row) {
    total +=
        SumRows<Lane, 1>(tile, rows.data + row * rows.stride, 0)[0] * RowKey(rows.seed, rows.origin + row);
  }
  return total;
}

template <typename T>
class Fingerprinter {
 public:
  Fingerprinter(const ConstView& view, const Dims& origin, uint64_t salt)
      : view_(view), origin_(origin), salt_(salt), last_axis_(view.extent.size() - 1) {
    // The sum may be taken in any order, so the inner loop gets the longest axis.
    for (size_t axis = 1; axis < last_axis_; ++axis) {
      if (view.extent[axis] >= view.extent[row_axis_]) row_axis_ = axis;
    }
  }

  uint64_t Sum() const {
    constexpr int kLanesPerElement = sizeof(T) == 8 ? 2 : 1;
    constexpr int64_t kTileColumns = Tile::kMaxLanes / kLanesPerElement;
    const int64_t columns = view_.extent[last_axis_];
    Tile tile;
    uint64_t total = 0;
    for (int64_t column = 0; column < columns; column += kTileColumns) {
      FillTile<kLanesPerElement>(salt_, last_axis_, origin_[last_axis_] + column,
                                 std::min(kTileColumns, columns - column), tile);
      const std::byte* data = view_.data + column * sizeof(T);
      total += last_axis_ == 0 ? SumRows<Lane, 1>(tile, data, 0)[0] : SumAxes(tile, 0, data);
    }
    return total;
  }

 private:
  using Lane = std::conditional_t<sizeof(T) == 8, uint32_t, T>;

  // The sum over `axis` and the axes after it, within the tile's columns.
  uint64_t SumAxes(const Tile& tile, size_t axis, const std::byte* data) const {
    if (axis == row_axis_) ++axis;
    if (axis == last_axis_) return SumKeyedRows<Lane>(tile, Along(row_axis_, data));
    const Rows slices = Along(axis, data);
    uint64_t total = 0;
    for (int64_t i = 0; i < slices.count; ++i) {
      total += RowKey(slices.seed, slices.origin + i) * SumAxes(tile, axis + 1, data + i * slices.stride);
    }
    return total;
  }

  Rows Along(size_t axis, const std::byte* data) const {
    return {data, view_.extent[axis], view_.strides[axis] * view_.width, AxisSeed(salt_, axis, 0),
            origin_[axis]};
  }

  const ConstView& view_;
  const Dims& origin_;
  const uint64_t salt_;
  const size_t last_axis_;
  size_t row_axis_ = 0;
};

}  // namespace weightsync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
