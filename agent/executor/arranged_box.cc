#include "agent/executor/arranged_box.h"

#include <algorithm>
#include <cstring>

#include "agent/kernels/elements.h"

namespace weightsync::executor {
namespace {

constexpr int64_t kLongestRunBytes = 64;
// Kernels keep neighbouring rows close together. A tile then uses each of its cache lines whole.
constexpr int64_t kTileRows = 32;
constexpr int64_t kTileRuns = 64;
constexpr int64_t kPrefetchedRuns = 2 * kTileRuns / kTileRows;

// The places of a box's rows, in row-major order. `place` gives an index's share on an axis.
template <typename Place>
void ListRows(const Task& task, Place place, std::vector<int64_t>& rows) {
  rows.assign(1, 0);
  for (int axis = task.axes - 2; axis >= 0; --axis) {
    const int64_t inner = std::ssize(rows);
    rows.resize(inner * task.extent[axis]);
    for (int64_t index = task.extent[axis]; index-- > 0;) {
      const int64_t share = place(axis, index);
      for (int64_t i = 0; i < inner; ++i) rows[index * inner + i] = rows[i] + share;
    }
  }
}

// Calls `function` with `bytes`, a power of two, as a constant.
template <int64_t kBytes = kLongestRunBytes, typename Function>
void WithRunBytes(int64_t bytes, Function function) {
  if (bytes == kBytes) return function(std::integral_constant<int64_t, kBytes>());
  if constexpr (kBytes > 1) WithRunBytes<kBytes / 2>(bytes, function);
}

}  // namespace

void ArrangedBox::Locate(const Task& task) {
  task_ = &task;
  const auto place = [&](int axis, int64_t index) {
    return task.arrangement->Locate(axis, static_cast<uint32_t>(index)) * task.box_width;
  };
  ListRows(task, place, rows_);
  const int64_t columns = task.extent[task.axes - 1];
  columns_.resize(columns);
  int64_t breaks = columns | kLongestRunBytes / task.box_width;
  for (int64_t i = 0; i < columns; ++i) {
    columns_[i] = place(task.axes - 1, i);
    if (i > 0 && columns_[i] != columns_[i - 1] + task.box_width) breaks |= i;
  }
  run_ = breaks & -breaks;
}

template <bool kGathers>
void ArrangedBox::Copy(std::byte* other, const int64_t* strides) const {
  const int64_t width = task_->box_width, rows = std::ssize(rows_), runs = std::ssize(columns_) / run_;
  std::vector<int64_t> other_rows;
  ListRows(
      *task_, [&](int axis, int64_t index) { return index * strides[axis] * width; }, other_rows);
  WithRunBytes(run_ * width, [&](auto bytes) {
    for (int64_t first_row = 0; first_row < rows; first_row += kTileRows) {
      for (int64_t first = 0; first < runs; first += kTileRuns) {
        const int64_t count = std::min(kTileRuns, runs - first);
        int64_t places[kTileRuns];
        for (int64_t i = 0; i < count; ++i) places[i] = columns_[(first + i) * run_];
        for (int64_t row = first_row; row < std::min(rows, first_row + kTileRows); ++row) {
          std::byte* const own = task_->box + rows_[row];
          std::byte* const dense = other + other_rows[row] + first * bytes;
          // Each half of the rows shares out the prefetches of the next tile's runs.
          for (int64_t i = 0; i < kPrefetchedRuns; ++i) {
            const int64_t next = first + kTileRuns + row % (kTileRows / 2) * kPrefetchedRuns + i;
            if (next < runs) __builtin_prefetch(own + columns_[next * run_]);
          }
#pragma GCC unroll 8
          for (int64_t i = 0; i < count; ++i) {
            if constexpr (kGathers) {
              std::memcpy(dense + i * bytes, own + places[i], bytes);
            } else {
              std::memcpy(own + places[i], dense + i * bytes, bytes);
            }
          }
        }
      }
    }
  });
}

void ArrangedBox::Write() const {
  const Task& task = *task_;
  if (task.op == list::Op::kWrite) return Copy</*kGathers=*/false>(task.data, task.data_strides);
  kernels::WithElementType(task.width, [&]<typename T>(T) {
    const T kept = task.op == list::Op::kSet ? 0 : ~T{0};
    const auto columns = static_cast<uint32_t>(columns_.size());
    for (int64_t i = 0; i < task.count; ++i) {
      const uint32_t position = task.positions[i];
      std::byte* const element = task.box + rows_[position / columns] + columns_[position % columns];
      kernels::StoreElement<T>(
          (kernels::LoadElement<T>(element) & kept) + kernels::LoadElement<T>(task.values, i), element);
    }
  });
}

void ArrangedBox::Gather(std::byte* dense) const {
  int64_t strides[list::kMaxAxes];
  DenseStrides(*task_, strides);
  Copy</*kGathers=*/true>(dense, strides);
}

}  // namespace weightsync::executor
