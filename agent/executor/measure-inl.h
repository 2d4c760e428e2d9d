// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_MEASURE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_MEASURE_INL_H_
#undef WEIGHTSYNC_MEASURE_INL_H_
#else
#define WEIGHTSYNC_MEASURE_INL_H_
#endif

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>
#include <vector>

#include "agent/executor/cast-inl.h"
#include "agent/executor/sources.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::kernels::HWY_NAMESPACE {

// Finds the largest size in each block. Without its sign, a float's bits order as an integer T does, with
// NaNs above all. Rounding keeps that order, so only the largest is rounded. The compiler vectorises the
// plain loops.
template <typename T>
class Measurer {
 public:
  Measurer(const executor::Blocks& blocks, std::vector<std::byte>& scratch) : blocks_(blocks) {
    auto &rows = blocks_.axis[blocks_.axes - 2], &columns = blocks_.axis[blocks_.axes - 1];
    if (columns.stride != 1 && rows.stride == 1) std::swap(rows, columns);
    columns_ = columns.extent;
    entries_ = columns.BlockOf(columns.extent - 1) + 1;
    rounded_ = GrowTo(scratch, entries_ * (sizeof(uint64_t) + sizeof(T)) + 2 * columns_ * sizeof(T));
    largest_ = reinterpret_cast<T*>(rounded_ + entries_ * sizeof(uint64_t));
    band_ = largest_ + entries_;
    halves_ = band_ + columns_;
  }

  void Run() {
    const executor::Blocks::Axis& axis = blocks_.axis[blocks_.axes - 2];
    for (uint32_t row = 0, rows = blocks_.rows(); row < rows;) {
      const uint32_t index = row % axis.extent;
      const uint32_t count = std::min(axis.block - (axis.phase + index) % axis.block, axis.extent - index);
      const auto [floats, entries] = blocks_.RowAt(row);
      // NOLINTBEGIN(*-int-to-ptr)
      Reduce(Flatten(reinterpret_cast<const std::byte*>(floats), count, axis.stride * int64_t{sizeof(T)}));
      Store(reinterpret_cast<std::byte*>(entries));
      // NOLINTEND(*-int-to-ptr)
      row += count;
    }
  }

 private:
  static HWY_INLINE T SizeAt(const std::byte* row, int64_t i) {
    return LoadElement<T>(row, i) & std::numeric_limits<T>::max();
  }

  // A contiguous row with the largest size in each column of `count` rows, which are `apart` bytes apart.
  const std::byte* Flatten(const std::byte* first, int64_t count, int64_t apart) const {
    const int64_t stride = blocks_.columns().stride, columns = columns_;
    if (count == 1 && stride == 1) return first;
    T* __restrict const band = band_;
    std::fill_n(band, columns, 0);
    // One row from each quarter: the hardware prefetcher follows four long streams better than short ones.
    const int64_t quarter = stride == 1 ? count / 4 : 0;
    for (int64_t row = 0; row < quarter; ++row) {
      const std::byte *const a = first + row * apart, *const b = a + quarter * apart;
      const std::byte *const c = b + quarter * apart, *const d = c + quarter * apart;
      for (int64_t i = 0; i < columns; ++i) {
        band[i] = std::max(
            band[i], std::max(std::max(SizeAt(a, i), SizeAt(b, i)), std::max(SizeAt(c, i), SizeAt(d, i))));
      }
    }
    for (int64_t row = 4 * quarter; row < count; ++row) {
      for (int64_t i = 0; i < columns; ++i)
        band[i] = std::max(band[i], SizeAt(first + row * apart, i * stride));
    }
    return reinterpret_cast<const std::byte*>(band);
  }

  static HWY_INLINE T Largest(const std::byte* run, int64_t count) {
    T largest = 0;
    for (int64_t i = 0; i < count; ++i) largest = std::max(largest, SizeAt(run, i));
    return largest;
  }

  static HWY_INLINE void Halve(const std::byte* __restrict from, int64_t count, T* __restrict to) {
    for (int64_t i = 0; i < count; ++i) to[i] = std::max(SizeAt(from, 2 * i), SizeAt(from, 2 * i + 1));
  }

  // Of `count` whole blocks. A short block would not pay for a loop of its own, so those are halved together.
  void ReduceWhole(const std::byte* run, int64_t block, int64_t count, T* largest) const {
    if (block > 32 || block == 1 || !std::has_single_bit(static_cast<uint64_t>(block))) {
      for (int64_t i = 0; i < count; ++i) largest[i] = Largest(run + i * block * sizeof(T), block);
      return;
    }
    for (T* halves = halves_; (block /= 2) > 1; halves += count * block) {
      Halve(run, count * block, halves);
      run = reinterpret_cast<const std::byte*>(halves);
    }
    Halve(run, count, largest);
  }

  void Reduce(const std::byte* row) const {
    const int64_t block = blocks_.columns().block;
    const int64_t head = std::min(columns_, (block - blocks_.columns().phase) % block);
    const int64_t whole = (columns_ - head) / block, rest = (columns_ - head) % block;
    T* largest = largest_;
    if (head > 0) *largest++ = Largest(row, head);
    row += head * sizeof(T);
    ReduceWhole(row, block, whole, largest);
    if (rest > 0) largest[whole] = Largest(row + whole * block * sizeof(T), rest);
  }

  // As codes::Rounded.
  void Store(std::byte* entries) const {
    using list::Type;
    const Type kept = cast::WidthOf(blocks_.dtype) == 2 ? blocks_.dtype : blocks_.type;
    const auto* sizes = reinterpret_cast<const std::byte*>(largest_);
    if (const CastRun narrow = FindCast(blocks_.type, kept)) {
      narrow(rounded_, sizes, entries_);
      sizes = rounded_;
    }
    const int64_t stride = blocks_.columns().table_stride;
    std::byte* const floats = stride == 1 ? entries : rounded_ + entries_ * sizeof(float);
    (kept == Type::kFloat32 ? CastElements<Type::kFloat32, Type::kFloat32> : FindCast(kept, Type::kFloat32))(
        floats, sizes, entries_);
    for (int64_t i = 0; stride != 1 && i < entries_; ++i)
      StoreElement(LoadElement<uint32_t>(floats, i), entries, i * stride);
  }

  executor::Blocks blocks_;
  int64_t columns_;
  int64_t entries_;  // In a row of the table.
  std::byte* rounded_;
  T* largest_;
  T* band_;
  T* halves_;
};

inline void MeasureBlocks(const executor::Blocks& blocks, std::vector<std::byte>& scratch) {
  if (blocks.width() == 2) return Measurer<int16_t>(blocks, scratch).Run();
  if (blocks.width() == 4) return Measurer<int32_t>(blocks, scratch).Run();
  Measurer<int64_t>(blocks, scratch).Run();
}

}  // namespace weightsync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
