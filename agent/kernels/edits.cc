#include "agent/kernels/edits.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "agent/kernels/elements.h"
#include "agent/kernels/keys.h"

namespace weightsync {
namespace {

// The store is in another core's cache, at best, so it is read while there is arithmetic to do.
constexpr int64_t kPrefetchAhead = 32;

// Divides positions in a block by the length of its rows, with a multiplication. Both are below 2^21.
class RowFinder {
 public:
  explicit RowFinder(int64_t columns) : factor_((uint64_t{1} << kShift) / columns + 1) {}
  uint32_t operator()(uint32_t position) const { return position * factor_ >> kShift; }

 private:
  static constexpr int kShift = 42;
  uint64_t factor_;
};

bool CopyPositions(const void* from, int64_t count, int64_t elements, std::vector<uint32_t>& to) {
  uint32_t* const positions = GrowTo(to, count);
  if (count > 0) std::memcpy(positions, from, count * sizeof(uint32_t));
  return RiseBelow(positions, count, elements);
}

}  // namespace

bool CopyValues(const std::byte* positions, const std::byte* values, int64_t count, int64_t elements,
                int width, Changes& changes) {
  changes.width = width;
  changes.count = count;
  std::copy_n(values, count * width, GrowTo(changes.differences, count * width));
  return CopyPositions(positions, count, elements, changes.positions);
}

bool Edits::Take(const View& block, const std::byte* positions, const std::byte* values, int64_t count) {
  block_ = block;
  all_change_ = true;
  std::copy_n(values, count * block.width, GrowTo(values_, count * block.width));
  const bool rise = CopyPositions(positions, count, block.elements(), positions_);
  count_ = rise ? count : 0;
  return rise;
}

bool Edits::Take(const View& block, const Changes& changes) {
  const bool taken = Take(block, reinterpret_cast<const std::byte*>(changes.positions.data()),
                          changes.differences.data(), changes.count);
  WithElementType(block.width, [&]<typename T>(T) {
    std::byte* const values = values_.data();
    for (int64_t i = 0; i < count_; ++i)
      StoreElement<T>(LoadElement<T>(values, i) + LoadElement<T>(block.data, positions_[i]), values, i);
  });
  return taken;
}

void Edits::Apply() const {
  // Copies, because the compiler must assume that a write to the block changes this object.
  WithElementType(block_.width, [data = block_.data, at = positions_.data(), values = values_.data(),
                                 count = count_]<typename T>(T) {
    for (int64_t i = 0; i < count; ++i) StoreElement(LoadElement<T>(values, i), data, at[i]);
  });
}

void Edits::ListRows(const Box& part, const Dims& origin, uint64_t salt) {
  const size_t last = part.extent.size() - 1;
  const auto columns = static_cast<uint32_t>(part.extent[last]);
  // Axis by axis, each row so far becomes as many rows as the next axis is long. That goes backwards, in
  // place.
  Row* const rows = GrowTo(rows_, block_.elements() / block_.extent[last]);
  rows[0] = {1, 0, columns};
  int64_t count = 1;
  auto stride = static_cast<uint32_t>(part.elements());
  for (size_t axis = 0; axis < last; count *= block_.extent[axis++]) {
    const uint64_t seed = AxisSeed(salt, axis, 0);
    const int64_t length = block_.extent[axis], first = part.offset[axis], taken = part.extent[axis];
    stride /= taken;
    for (int64_t outer = count; outer-- > 0;) {
      const Row row = rows[outer];
      Row* const inner = rows + outer * length;
      std::fill_n(inner, length, Row{});
      for (int64_t i = 0; i < taken; ++i)
        inner[first + i] = {row.key * RowKey(seed, origin[axis] + i),
                            static_cast<uint32_t>(row.position + i * stride), row.columns};
    }
  }
}

// No branch here depends on a position, as it would be mispredicted in every row.
template <typename T>
uint64_t Edits::SelectAs(const Box& part, const Dims& origin, uint64_t salt, Changes& changes) {
  const size_t last = part.extent.size() - 1;
  const auto block_columns = static_cast<uint32_t>(block_.extent[last]);
  const auto first_column = static_cast<uint32_t>(part.offset[last]);
  const auto first_key = static_cast<uint32_t>(origin[last]);
  const uint64_t low_seed = AxisSeed(salt, last, 0);
  const uint64_t high_seed = AxisSeed(salt, last, 1);
  ListRows(part, origin, salt);
  const RowFinder row_of(block_columns);
  const Row* const rows = rows_.data();
  const uint32_t* const from = positions_.data();
  const std::byte* const block = block_.data;
  const std::byte* const values = values_.data();

  const int64_t all = count_;
  const bool whole = part.extent == block_.extent;
  uint32_t* const selected = GrowTo(selected_, all + kPrefetchAhead);
  int64_t count = whole ? all : 0;
  std::iota(selected, selected + count, 0);
  for (int64_t i = 0; i < all && !whole; ++i) {
    const uint32_t row = row_of(from[i]);
    selected[count] = i;
    count += from[i] - row * block_columns - first_column < rows[row].columns ? 1 : 0;
  }
  std::fill_n(selected + count, kPrefetchAhead, 0);
  for (int64_t k = 0; k < kPrefetchAhead; ++k) __builtin_prefetch(block + from[selected[k]] * sizeof(T));
  const bool tabled = part.extent[last] < count;
  uint32_t* const keys = GrowTo(keys_, tabled ? part.extent[last] : 0);
  for (uint32_t column = 0; tabled && column < part.extent[last]; ++column)
    keys[column] = ColumnKey(low_seed, first_key + column);

  uint32_t* const positions = GrowTo(changes.positions, count);
  std::byte* const differences = GrowTo(changes.differences, count * sizeof(T));
  uint64_t sum = 0;
  bool same = false;
  for (int64_t k = 0; k < count; ++k) {
    __builtin_prefetch(block + from[selected[k + kPrefetchAhead]] * sizeof(T));
    const int64_t i = selected[k];
    const uint32_t row = row_of(from[i]);
    const uint32_t column = from[i] - row * block_columns - first_column;
    const T was = LoadElement<T>(block, from[i]);
    const T is = LoadElement<T>(values, i);
    same |= is == was;
    uint64_t rise = (uint64_t{static_cast<uint32_t>(is)} - static_cast<uint32_t>(was)) *
                    (tabled ? keys[column] : ColumnKey(low_seed, first_key + column));
    if constexpr (sizeof(T) == 8)
      rise += ((is >> 32) - (was >> 32)) * ColumnKey(high_seed, first_key + column);
    sum += rise * rows[row].key;
    positions[k] = rows[row].position + column;
    StoreElement<T>(is - was, differences, k);
  }
  all_change_ &= !same;
  changes.count = count;
  return sum;
}

uint64_t Edits::Select(const Box& part, const Dims& origin, uint64_t salt, Changes& changes) {
  changes.width = block_.width;
  changes.count = 0;
  if (count_ == 0) return 0;
  return WithElementType(block_.width,
                         [&]<typename T>(T) { return SelectAs<T>(part, origin, salt, changes); });
}

}  // namespace weightsync
