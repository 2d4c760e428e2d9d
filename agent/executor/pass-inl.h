// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_PASS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_PASS_INL_H_
#undef WEIGHTSYNC_PASS_INL_H_
#else
#define WEIGHTSYNC_PASS_INL_H_
#endif

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "agent/executor/cast-inl.h"
#include "agent/executor/encode-inl.h"
#include "agent/executor/executor.h"
#include "agent/executor/fused-inl.h"
#include "agent/kernels/diff-inl.h"
#include "agent/kernels/fingerprint-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::kernels::HWY_NAMESPACE {

// What an executor keeps from one pass to the next.
struct Workspace {
  // The column keys of a row, a slab's width to a tile. A tensor's next box most often has the same.
  struct Keys {
    bool operator==(const Keys&) const = default;

    uint64_t salt;
    int64_t first_column;
    int64_t columns;
    int axes;
    int width;
  } keys = {};
  std::vector<SlabKeys> tiles = std::vector<SlabKeys>(1);
  Encoder encoder;

  HWY_ALIGN_MAX std::byte cast[kSlabElements * sizeof(uint64_t)];
  uint32_t positions[kSlabElements + kPositionBatch];
};

// Some consecutive rows, or a part of one.
template <typename Byte>
struct Slab {
  Byte* Row(int64_t row) const { return data + row * stride; }

  Byte* data;
  int64_t stride;  // In bytes.
};

// One task, whose rows are contiguous or encoded, on elements of type T.
template <typename T>
class Pass {
 public:
  // `mark_strides` index the task's marks.
  Pass(executor::Task& task, const int64_t* mark_strides, Workspace& workspace)
      : task_(task),
        mark_strides_(mark_strides),
        workspace_(workspace),
        last_(task.axes - 1),
        cast_(FindCast(task.box_type, task.type)) {}

  void Run() {
    if (task_.keyed) FillKeys();
    if (task_.encoding != nullptr) workspace_.encoder.Begin(task_);
    task_.result.fingerprint = RunAxes(0, 0, task_.data, task_.first_mark);
    task_.result.count = static_cast<uint32_t>(found_);
  }

 private:
  using Op = list::Op;
  using Lane = std::conditional_t<sizeof(T) == 8, uint32_t, T>;
  static constexpr int kLanesPerElement = sizeof(T) == 8 ? 2 : 1;

  // The inputs of a slab's fingerprint. Fingerprinting keeps the CPU busy and the memory idle, so it also
  // prefetches the box's next slab.
  struct Keying {
    SlabKeys* keys;
    uint64_t seed;
    int64_t first_row;
    Slab<const std::byte> upcoming;
  };

  void FillTileAt(int64_t column, SlabKeys& keys) const {
    keys.split = false;
    FillTile<kLanesPerElement>(task_.salt, last_, task_.origin[last_] + column,
                               std::min(kSlabElements, task_.extent[last_] - column), keys.tile);
  }

  // The keys of a single row are used once, so they are made as they are needed.
  bool single_row() const { return task_.elements == task_.extent[last_]; }

  void FillKeys() {
    const Workspace::Keys keys{task_.salt, task_.origin[last_], single_row() ? 0 : task_.extent[last_],
                               task_.axes, task_.width};
    if (std::exchange(workspace_.keys, keys) == keys) return;
    SlabKeys* const tiles = GrowTo(workspace_.tiles, (keys.columns + kSlabElements - 1) / kSlabElements);
    for (int64_t column = 0; column < keys.columns; column += kSlabElements)
      FillTileAt(column, tiles[column / kSlabElements]);
  }

  SlabKeys& TileAt(int64_t column) {
    if (!single_row()) return workspace_.tiles[column / kSlabElements];
    FillTileAt(column, workspace_.tiles.front());
    return workspace_.tiles.front();
  }

  uint64_t KeyOfRow(const Keying& keying, int64_t row) const {
    return last_ == 0 ? 1 : RowKey(keying.seed, keying.first_row + row);
  }

  // RunAxes and RunMatrix return their part of the fingerprint. `box` counts bytes from the task's.
  uint64_t RunAxes(int axis, int64_t box, std::byte* data, int64_t mark) {
    if (axis + 1 >= last_) return RunMatrix(box, data, mark);
    const uint64_t seed = AxisSeed(task_.salt, axis, 0);
    uint64_t sum = 0;
    for (int64_t i = 0; i < task_.extent[axis]; ++i) {
      sum += RowKey(seed, task_.origin[axis] + i) *
             RunAxes(axis + 1, box + i * task_.box_strides[axis] * task_.box_width,
                     DataAt(data, i * task_.data_strides[axis]), mark + i * mark_strides_[axis]);
    }
    return sum;
  }

  static std::byte* DataAt(std::byte* data, int64_t element) {
    return data == nullptr ? nullptr : data + element * sizeof(T);
  }

  uint64_t RunMatrix(int64_t box, std::byte* data, int64_t mark) {
    const int axis = std::max(last_ - 1, 0);
    const int64_t rows = last_ == 0 ? 1 : task_.extent[axis];
    const int64_t columns = task_.extent[last_];
    const int64_t box_stride = task_.box_strides[axis] * task_.box_width;
    const int64_t data_stride = task_.data_strides[axis];
    const int64_t slab_rows = std::max<int64_t>(1, kSlabElements / columns);
    const uint64_t seed = AxisSeed(task_.salt, axis, 0);
    uint64_t sum = 0;
    for (int64_t row = 0; row < rows; row += slab_rows) {
      for (int64_t column = 0; column < columns; column += kSlabElements) {
        rows_ = std::min(slab_rows, rows - row);
        columns_ = std::min(kSlabElements, columns - column);
        const int64_t at = box + row * box_stride + column * task_.box_width;
        const Slab<std::byte> own =
            task_.encoding == nullptr ? Slab<std::byte>{task_.box + at, box_stride}
                                      : Slab<std::byte>{workspace_.encoder.Take(position_, rows_ * columns_),
                                                        columns_ * int64_t{sizeof(T)}};
        const Slab<std::byte> dense{DataAt(data, row * data_stride + column),
                                    data_stride * int64_t{sizeof(T)}};
        const std::byte* const next = task_.encoding != nullptr ? workspace_.encoder.upcoming()
                                      : column + columns_ < columns
                                          ? own.data + columns_ * task_.box_width
                                          : task_.box + box + (row + rows_) * box_stride;
        const Keying keying{
            task_.keyed ? &TileAt(column) : nullptr, seed, task_.origin[axis] + row, {next, own.stride}};
        if (const std::optional<uint64_t> fused = TryFused(own, dense, keying)) {
          sum += *fused;
        } else {
          const Slab<const std::byte> now = Move(own, dense);
          if (task_.op == Op::kMarked && task_.marks != nullptr)
            ListMarked(now, mark + row * mark_strides_[axis] + column * mark_strides_[last_], axis);
          Screen(now);
          if (task_.keyed) sum += FingerprintSlab(now, keying);
        }
        position_ += rows_ * columns_;
      }
    }
    return sum;
  }

  // Calls `visit` with a first row and a number of elements, for each run that is contiguous on both sides.
  template <typename Visit>
  HWY_INLINE void ForEachRun(bool contiguous, Visit visit) const {
    if (contiguous) return visit(0, rows_ * columns_);
    for (int64_t row = 0; row < rows_; ++row) visit(row, columns_);
  }

  template <typename Byte>
  bool IsDense(const Slab<Byte>& slab, int64_t width = sizeof(T)) const {
    return slab.stride == columns_ * width;
  }

  // Does the op's own work, and returns where the slab's elements then are.
  Slab<const std::byte> Move(const Slab<std::byte>& own, const Slab<std::byte>& data) {
    Slab<std::byte> now = own;
    if (task_.op == Op::kRead || cast_ != nullptr) {
      now = task_.op == Op::kRead ? data : Slab<std::byte>{workspace_.cast, columns_ * int64_t{sizeof(T)}};
      ForEachRun(IsDense(own, task_.box_width) && IsDense(now), [&](int64_t row, int64_t count) {
        if (cast_ != nullptr) return cast_(now.Row(row), own.Row(row), count);
        std::memcpy(now.Row(row), own.Row(row), count * sizeof(T));
      });
    }
    const bool dense = IsDense(now) && IsDense(data);
    if (task_.op == Op::kWrite) {
      ForEachRun(dense, [&](int64_t row, int64_t count) {
        std::memcpy(own.Row(row), data.Row(row), count * sizeof(T));
      });
    } else if (task_.op == Op::kDiff) {
      ForEachRun(dense, [&](int64_t row, int64_t count) { Diff(now.Row(row), data.Row(row), row, count); });
    } else if (list::Patches(task_.op)) {
      ForEachRun(IsDense(own), [&](int64_t row, int64_t count) { Patch(own.Row(row), row, count); });
    }
    return {now.data, now.stride};
  }

  void Patch(std::byte* run, int64_t row, int64_t count) {
    // Locals, because the compiler must assume that a write to the tensor changes the task.
    const uint32_t* const positions = task_.positions;
    const std::byte* const values = task_.values;
    const int64_t changes = task_.count;
    const T kept = task_.op == Op::kSet ? 0 : ~T{0};
    const int64_t first = position_ + row * columns_;
    int64_t i = patched_;
    for (; i < changes && positions[i] < first + count; ++i) {
      const int64_t at = positions[i] - first;
      StoreElement<T>((LoadElement<T>(run, at) & kept) + LoadElement<T>(values, i), run, at);
    }
    patched_ = i;
  }

  void Diff(const std::byte* now, const std::byte* previous, int64_t row, int64_t count) {
    const Segment segment{now, previous, previous + kSlabElements * sizeof(T), count, 0};
    if (found_ > task_.count) {
      found_ += CountChanges<T>(segment);
    } else {
      List(now, row, ListPositions<T>(segment, workspace_.positions) - workspace_.positions);
    }
  }

  // Lists the workspace's first `count` positions, which count from the start of the slab's `row`.
  void List(const std::byte* now, int64_t row, int64_t count) {
    const int64_t before = std::exchange(found_, found_ + count);
    if (found_ > task_.count) return;
    const auto first = static_cast<uint32_t>(position_ + row * columns_);
    uint32_t* const positions = task_.positions + before;
    std::byte* const values = task_.values + before * sizeof(T);
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t at = workspace_.positions[i];
      positions[i] = first + at;
      StoreElement(LoadElement<T>(now, at), values, i);
    }
  }

  // At most 56 marks, from bit number `first`. It reads no byte that holds none of them.
  uint64_t MarksAt(int64_t first, int64_t count) const {
    const std::byte* const bytes = task_.marks + first / 8;
    const int64_t spanned = (first % 8 + count + 7) / 8;
    uint64_t word = 0;
    if (spanned >= 7) {
      word = LoadElement<uint32_t>(bytes) | uint64_t{LoadElement<uint32_t>(bytes + spanned - 4)}
                                                << (8 * (spanned - 4));
    } else {
      for (int64_t i = 0; i < spanned; ++i) word |= std::to_integer<uint64_t>(bytes[i]) << (8 * i);
    }
    return word >> (first % 8) & ((uint64_t{1} << count) - 1);
  }

  void ListMarked(const Slab<const std::byte>& now, int64_t mark, int row_axis) {
    const int64_t stride = mark_strides_[last_];
    const int64_t together = stride == 1 ? 56 : 1;
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t first = mark + row * mark_strides_[row_axis];
      uint32_t* end = workspace_.positions;
      for (int64_t column = 0; column < columns_; column += together)
        end = AppendPositions(MarksAt(first + column * stride, std::min(together, columns_ - column)), column,
                              end);
      List(now.Row(row), row, end - workspace_.positions);
    }
  }

  bool IsSpecial(T bits) const {
    const auto mask = static_cast<Lane>(task_.special_mask), special = static_cast<Lane>(task_.special);
    const bool lower = (static_cast<Lane>(bits) & mask) == special;
    if constexpr (sizeof(T) < 8)
      return lower;
    else
      return ((bits >> 32 & mask) == special) | (lower & (task_.screen_width == 4));
  }

  void Screen(const Slab<const std::byte>& now) {
    if (task_.screen_width == 0 || task_.result.non_finite != list::kAllFinite) return;
    ForEachRun(IsDense(now), [&](int64_t row, int64_t count) {
      const std::byte* const run = now.Row(row);
      // With no early exit, the compiler vectorises this loop.
      T any = 0;
      for (int64_t i = 0; i < count; ++i) any |= static_cast<T>(IsSpecial(LoadElement<T>(run, i)));
      uint32_t& first = task_.result.non_finite;
      for (int64_t i = 0; any != 0 && first == list::kAllFinite; ++i) {
        if (IsSpecial(LoadElement<T>(run, i))) first = static_cast<uint32_t>(position_ + row * columns_ + i);
      }
    });
  }

  uint64_t FingerprintSlab(const Slab<const std::byte>& now, const Keying& keying) const {
    uint64_t sum = 0;
#if HWY_TARGET != HWY_SCALAR
    if constexpr (sizeof(T) <= 2) {
      if (task_.box_width == sizeof(T) && CanFuse<T>(columns_)) {
        keying.keys->Split();
        FusedRows<T, false, false> fused(nullptr);
        for (int64_t row = 0; row < rows_; ++row) {
          sum += KeyOfRow(keying, row) * fused.Run(*keying.keys, const_cast<std::byte*>(now.Row(row)),
                                                   nullptr, keying.upcoming.Row(row), nullptr, 0);
        }
        return sum;
      }
    }
#endif
    for (int64_t row = 0; row < rows_; ++row) {
      const std::byte* const upcoming = keying.upcoming.Row(row);
      sum += KeyOfRow(keying, row) * (task_.box_width > int{sizeof(T)}
                                          ? SumRow<Lane, 2>(keying.keys->tile, now.Row(row), upcoming)
                                          : SumRow<Lane, 1>(keying.keys->tile, now.Row(row), upcoming));
    }
    return sum;
  }

  // Does all the slab's work and gives its part of the fingerprint, if FusedRows can.
  std::optional<uint64_t> TryFused([[maybe_unused]] const Slab<std::byte>& own,
                                   [[maybe_unused]] const Slab<std::byte>& data,
                                   [[maybe_unused]] const Keying& keying) {
#if HWY_TARGET != HWY_SCALAR
    if (!task_.keyed || !CanFuse<T>(columns_)) return std::nullopt;
    [[maybe_unused]] const bool diffs = task_.op == Op::kDiff && found_ <= task_.count;
    if constexpr (sizeof(T) == 2) {
      const bool casts = cast_ == Float32ToBfloat16;
      const Slab<std::byte> scratch{workspace_.cast, columns_ * 2};
      if (casts && task_.op == Op::kRead) return RunFused<true, false>(own, data, data, keying);
      if (casts && task_.op == Op::kFingerprint) return RunFused<true, false>(own, scratch, data, keying);
      if (casts && diffs) return RunFused<true, true>(own, scratch, data, keying);
    }
    if constexpr (sizeof(T) <= 2) {
      if (diffs && cast_ == nullptr && IsDense(own)) return RunFused<false, true>(own, own, data, keying);
    }
#endif
    return std::nullopt;
  }

#if HWY_TARGET != HWY_SCALAR
  // With kDiffs, `now` must be dense.
  template <bool kCasts, bool kDiffs>
  HWY_NOINLINE std::optional<uint64_t> RunFused(const Slab<std::byte>& own, const Slab<std::byte>& now,
                                                const Slab<std::byte>& previous, const Keying& keying) {
    keying.keys->Split();
    FusedRows<T, kCasts, kDiffs> fused(workspace_.positions, task_.special);
    uint64_t sum = 0;
    for (int64_t row = 0; row < rows_; ++row) {
      sum += KeyOfRow(keying, row) * fused.Run(*keying.keys, now.Row(row), own.Row(row),
                                               keying.upcoming.Row(row), kDiffs ? previous.Row(row) : nullptr,
                                               row * columns_);
    }
    if (!fused.exact()) return std::nullopt;
    if constexpr (kDiffs) List(now.data, 0, fused.end() - workspace_.positions);
    // `finite` holds for formats in which the largest numbers are the special ones.
    const bool ordered =
        task_.special == task_.special_mask && task_.special > 1 && task_.special < 1U << (8 * sizeof(T) - 1);
    if (!ordered || !fused.finite()) Screen({now.data, now.stride});
    return sum;
  }
#endif

  executor::Task& task_;
  const int64_t* const mark_strides_;
  Workspace& workspace_;
  const int last_;
  const CastRun cast_;
  // The present slab: its size, and the row-major index of its first element.
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t position_ = 0;
  int64_t found_ = 0;
  int64_t patched_ = 0;
};

inline void RunPass(executor::Task& task, const int64_t* mark_strides, Workspace& workspace) {
  switch (task.width) {
    case 1:
      return Pass<uint8_t>(task, mark_strides, workspace).Run();
    case 2:
      return Pass<uint16_t>(task, mark_strides, workspace).Run();
    case 4:
      return Pass<uint32_t>(task, mark_strides, workspace).Run();
    default:
      return Pass<uint64_t>(task, mark_strides, workspace).Run();
  }
}

}  // namespace weightsync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
