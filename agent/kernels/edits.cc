#include "agent/kernels/edits.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "agent/kernels/elements.h"
#include "agent/kernels/keys.h"

namespace weightsync::kernels {
namespace {

// The block is in another core's cache at best, so its elements are prefetched this many changes ahead.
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

// Builds a table with an entry for each row of `block`, one axis at a time. Each entry so far is replaced by
// `extend(axis)(entry, index)` for every index of that axis. It works backwards, and so in place.
template <typename Entry, typename Extend>
const Entry* ListRows(const View& block, Entry first, std::vector<Entry>& room, Extend extend) {
  Entry* const rows = GrowTo(room, block.elements() / block.extent.back());
  rows[0] = first;
  int64_t count = 1;
  for (size_t axis = 0; axis + 1 < block.extent.size(); count *= block.extent[axis++]) {
    const int64_t length = block.extent[axis];
    const auto along = extend(axis);
    for (int64_t outer = count; outer-- > 0;) {
      const Entry row = rows[outer];
      for (int64_t i = 0; i < length; ++i) rows[outer * length + i] = along(row, i);
    }
  }
  return rows;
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
  std::copy_n(values, count * block.width, GrowTo(values_, count * block.width));
  const bool rise = CopyPositions(positions, count, block.elements(), all_.positions);
  all_.width = selected_.width = block.width;
  all_.count = rise ? count : 0;
  return rise;
}

bool Edits::Take(const View& block, const Changes& changes) {
  const bool taken = Take(block, reinterpret_cast<const std::byte*>(changes.positions.data()),
                          changes.differences.data(), changes.count);
  WithElementType(block.width, [&]<typename T>(T) {
    std::byte* const values = values_.data();
    for (int64_t i = 0; i < all_.count; ++i)
      StoreElement<T>(LoadElement<T>(values, i) + LoadElement<T>(block.data, all_.positions[i]), values, i);
  });
  return taken;
}

template <typename T, bool kApplies>
void Edits::ComputeRises() {
  // Locals, because the compiler must assume that a write to the block changes this object.
  const int64_t count = all_.count;
  std::byte* const block = block_.data;
  uint32_t* const positions = GrowTo(all_.positions, count + kPrefetchAhead);
  std::fill_n(positions + count, kPrefetchAhead, 0);
  for (int64_t i = 0; kApplies && i < kPrefetchAhead; ++i)
    __builtin_prefetch(block + positions[i] * sizeof(T));

  const size_t last = origin_.size() - 1;
  const auto columns = static_cast<uint32_t>(block_.extent[last]);
  const auto first_column = static_cast<uint32_t>(origin_[last]);
  const uint64_t low_seed = AxisSeed(salt_, last, 0);
  const uint64_t high_seed = AxisSeed(salt_, last, 1);
  const bool tabled = columns < count;
  uint32_t* const column_keys = GrowTo(column_keys_, tabled ? columns : 0);
  for (uint32_t column = 0; tabled && column < columns; ++column)
    column_keys[column] = ColumnKey(low_seed, first_column + column);
  const uint64_t* const row_keys = ListRows(block_, uint64_t{1}, row_keys_, [&](size_t axis) {
    return [seed = AxisSeed(salt_, axis, 0), first = origin_[axis]](uint64_t key, int64_t i) {
      return key * RowKey(seed, first + i);
    };
  });

  const RowFinder row_of(columns);
  const std::byte* const values = values_.data();
  std::byte* const differences = GrowTo(all_.differences, count * sizeof(T));
  uint64_t* const rises = GrowTo(rises_, count);
  uint64_t sum = 0;
  bool same = false;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t position = positions[i];
    const T is = LoadElement<T>(values, i);
    const T was = kApplies ? LoadElement<T>(block, position) : is - LoadElement<T>(differences, i);
    if constexpr (kApplies) {
      __builtin_prefetch(block + positions[i + kPrefetchAhead] * sizeof(T));
      StoreElement(is, block, position);
      StoreElement<T>(is - was, differences, i);
    }
    same |= is == was;
    const uint32_t row = row_of(position);
    const uint32_t column = position - row * columns;
    uint64_t rise = (uint64_t{static_cast<uint32_t>(is)} - static_cast<uint32_t>(was)) *
                    (tabled ? column_keys[column] : ColumnKey(low_seed, first_column + column));
    if constexpr (sizeof(T) == 8)
      rise += ((is >> 32) - (was >> 32)) * ColumnKey(high_seed, first_column + column);
    sum += rises[i] = rise * row_keys[row];
  }
  rise_ = sum;
  all_change_ = !same;
}

Edits::Selection Edits::Apply(const Dims& origin, uint64_t salt) {
  origin_ = origin;
  salt_ = salt;
  rise_ = 0;
  all_change_ = true;
  if (all_.count > 0) WithElementType(block_.width, [&]<typename T>(T) { ComputeRises<T, true>(); });
  return {all_, rise_};
}

// No branch here depends on a position, as it would be mispredicted in every row.
template <typename T>
uint64_t Edits::SelectAs(const Box& part) {
  auto stride = static_cast<uint32_t>(part.elements());
  const Row* const rows =
      ListRows(block_, Row{0, static_cast<uint32_t>(part.extent.back())}, rows_, [&](size_t axis) {
        const auto first = static_cast<uint32_t>(part.offset[axis]);
        const auto taken = static_cast<uint32_t>(part.extent[axis]);
        return [first, taken, step = stride /= taken](Row row, uint32_t i) {
          return Row{row.position + (i - first) * step, i - first < taken ? row.columns : 0};
        };
      });
  const auto columns = static_cast<uint32_t>(block_.extent.back());
  const auto first_column = static_cast<uint32_t>(part.offset.back());
  const RowFinder row_of(columns);
  const int64_t all = all_.count;
  const uint32_t* const all_positions = all_.positions.data();
  const std::byte* const all_differences = all_.differences.data();
  const uint64_t* const rises = rises_.data();
  uint32_t* const positions = GrowTo(selected_.positions, all);
  std::byte* const differences = GrowTo(selected_.differences, all * sizeof(T));
  int64_t count = 0;
  uint64_t sum = 0;
  for (int64_t i = 0; i < all; ++i) {
    const uint32_t number = row_of(all_positions[i]);
    const Row row = rows[number];
    const uint32_t column = all_positions[i] - number * columns - first_column;
    const uint64_t inside = column < row.columns ? 1 : 0;
    positions[count] = row.position + column;
    StoreElement(LoadElement<T>(all_differences, i), differences, count);
    sum += rises[i] & -inside;
    count += static_cast<int64_t>(inside);
  }
  selected_.count = count;
  return sum;
}

Edits::Selection Edits::Select(const Box& part, uint64_t salt) {
  if (all_.count == 0) return {all_, 0};
  return WithElementType(block_.width, [&]<typename T>(T) -> Selection {
    if (std::exchange(salt_, salt) != salt) ComputeRises<T, false>();
    if (part.extent == block_.extent) return {all_, rise_};
    return {selected_, SelectAs<T>(part)};
  });
}

}  // namespace weightsync::kernels
