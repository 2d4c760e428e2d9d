#include <algorithm>

#include "agent/executor/executor.h"
#include "agent/kernels/elements.h"

namespace weightsync::executor {
namespace {

// A transposed side then uses each of its cache lines whole before that is evicted.
constexpr int64_t kBand = 16;

template <typename T>
void CopyAxes(const int64_t* extent, int axes, std::byte* to, const int64_t* to_strides,
              const std::byte* from, const int64_t* from_strides) {
  if (axes > 2) {
    for (int64_t i = 0; i < extent[0]; ++i) {
      CopyAxes<T>(extent + 1, axes - 1, to + i * to_strides[0] * sizeof(T), to_strides + 1,
                  from + i * from_strides[0] * sizeof(T), from_strides + 1);
    }
    return;
  }
  const int64_t rows = axes == 2 ? extent[0] : 1;
  const int64_t columns = extent[axes - 1];
  const int64_t to_row = to_strides[0], to_column = to_strides[axes - 1];
  const int64_t from_row = from_strides[0], from_column = from_strides[axes - 1];
  const int64_t band = to_column == 1 && from_column == 1 ? columns : kBand;
  for (int64_t first = 0; first < columns; first += band) {
    const int64_t end = std::min(first + band, columns);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = first; column < end; ++column) {
        kernels::StoreElement(kernels::LoadElement<T>(from, row * from_row + column * from_column), to,
                              row * to_row + column * to_column);
      }
    }
  }
}

}  // namespace

void DenseStrides(const Task& task, int64_t* strides) {
  int64_t stride = 1;
  for (int axis = task.axes; axis-- > 0; stride *= task.extent[axis]) strides[axis] = stride;
}

void CopyBox(const Task& task, int width, std::byte* to, const int64_t* to_strides, const std::byte* from,
             const int64_t* from_strides) {
  kernels::WithElementType(
      width, [&]<typename T>(T) { CopyAxes<T>(task.extent, task.axes, to, to_strides, from, from_strides); });
}

void PatchBox(const Task& task) {
  kernels::WithElementType(task.width, [&]<typename T>(T) {
    const T kept = task.op == list::Op::kSet ? 0 : ~T{0};
    for (int64_t i = 0; i < task.count; ++i) {
      int64_t at = 0;
      uint32_t rest = task.positions[i];
      for (int axis = task.axes; axis-- > 0;) {
        const auto extent = static_cast<uint32_t>(task.extent[axis]);
        at += rest % extent * task.box_strides[axis];
        rest /= extent;
      }
      kernels::StoreElement<T>(
          (kernels::LoadElement<T>(task.box, at) & kept) + kernels::LoadElement<T>(task.values, i), task.box,
          at);
    }
  });
}

}  // namespace weightsync::executor
