#include "agent/kernels/edits.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "agent/kernels/elements.h"
#include "agent/kernels/keys.h"

namespace weightsync {
namespace {

bool CopyPositions(const void* from, int64_t count, int64_t elements, std::vector<uint32_t>& to) {
  uint32_t* const positions = GrowTo(to, count + 1);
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

bool Edits::TakePositions(const ConstView& block, const void* positions, int64_t count) {
  strides_ = block.strides;
  width_ = block.width;
  count_ = count;
  if (!CopyPositions(positions, count, block.elements(), positions_)) return false;
  positions_[count] = UINT32_MAX;
  WithElementType(width_,
                  [&, at = positions_.data(), before = GrowTo(before_, count * width_)]<typename T>(T) {
                    for (int64_t i = 0; i < count; ++i)
                      StoreElement(LoadElement<T>(block.data, at[i]), before, i);
                  });
  return true;
}

bool Edits::Take(const ConstView& block, const std::byte* positions, const std::byte* values, int64_t count) {
  if (!TakePositions(block, positions, count)) return false;
  std::copy_n(values, count * width_, GrowTo(after_, count * width_));
  return WithElementType(width_, [&, before = before_.data(), after = after_.data()]<typename T>(T) {
    T same = 0;
    for (int64_t i = 0; i < count; ++i) same |= LoadElement<T>(before, i) == LoadElement<T>(after, i) ? 1 : 0;
    return same == 0;
  });
}

bool Edits::Take(const ConstView& block, const Changes& changes) {
  if (!TakePositions(block, changes.positions.data(), changes.count)) return false;
  const std::byte* const differences = changes.differences.data();
  return WithElementType(
      width_, [&, before = before_.data(), after = GrowTo(after_, count_ * width_)]<typename T>(T) {
        T same = 0;
        for (int64_t i = 0, count = count_; i < count; ++i) {
          same |= LoadElement<T>(differences, i) == 0 ? 1 : 0;
          StoreElement<T>(LoadElement<T>(before, i) + LoadElement<T>(differences, i), after, i);
        }
        return same == 0;
      });
}

template <typename T>
uint64_t Edits::SelectAs(const Box& part, const Dims& origin, uint64_t salt, Changes& changes) const {
  // Locals, because the compiler must assume that a write to `changes` changes this object.
  const uint32_t* const from = positions_.data();
  const std::byte* const before = before_.data();
  const std::byte* const after = after_.data();
  uint32_t* const positions = GrowTo(changes.positions, count_);
  std::byte* const differences = GrowTo(changes.differences, count_ * sizeof(T));
  const size_t last = part.extent.size() - 1;
  const auto columns = static_cast<uint32_t>(part.extent[last]);
  const auto first_column = static_cast<uint32_t>(origin[last]);
  const uint64_t low_seed = AxisSeed(salt, last, 0);
  const uint64_t high_seed = AxisSeed(salt, last, 1);
  Dims seeds(last);
  int64_t start = 0;  // Of the row, in the block.
  for (size_t axis = 0; axis <= last; ++axis) {
    if (axis < last) seeds[axis] = static_cast<int64_t>(AxisSeed(salt, axis, 0));
    start += part.offset[axis] * strides_[axis];
  }

  Dims index(last, 0);
  uint64_t total = 0;
  int64_t listed = 0;
  int64_t i = 0;
  for (int64_t position = 0, end = part.elements(); position < end && i < count_; position += columns) {
    while (from[i] < start) ++i;
    uint64_t sum = 0;
    for (; from[i] - start < columns; ++i, ++listed) {
      const auto column = static_cast<uint32_t>(from[i] - start);
      const T was = LoadElement<T>(before, i);
      const T is = LoadElement<T>(after, i);
      positions[listed] = position + column;
      StoreElement<T>(is - was, differences, listed);
      sum += (uint64_t{static_cast<uint32_t>(is)} - static_cast<uint32_t>(was)) *
             ColumnKey(low_seed, first_column + column);
      if constexpr (sizeof(T) == 8)
        sum += ((is >> 32) - (was >> 32)) * ColumnKey(high_seed, first_column + column);
    }
    for (size_t axis = 0; axis < last; ++axis) sum *= RowKey(seeds[axis], origin[axis] + index[axis]);
    total += sum;
    for (size_t axis = last; axis-- > 0;) {
      start += strides_[axis];
      if (++index[axis] < part.extent[axis]) break;
      start -= strides_[axis] * std::exchange(index[axis], 0);
    }
  }
  changes.width = sizeof(T);
  changes.count = listed;
  return total;
}

uint64_t Edits::Select(const Box& part, const Dims& origin, uint64_t salt, Changes& changes) const {
  return WithElementType(width_, [&]<typename T>(T) { return SelectAs<T>(part, origin, salt, changes); });
}

void Edits::Apply(std::byte* block) const {
  WithElementType(width_,
                  [block, at = positions_.data(), after = after_.data(), count = count_]<typename T>(T) {
                    for (int64_t i = 0; i < count; ++i) StoreElement(LoadElement<T>(after, i), block, at[i]);
                  });
}

}  // namespace weightsync
