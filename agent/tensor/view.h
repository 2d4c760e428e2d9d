#pragma once

#include <cstddef>
#include <cstdint>

#include "agent/tensor/box.h"

namespace weightsync {
namespace device {
class Device;
}  // namespace device
using device::Device;
}  // namespace weightsync

namespace weightsync::tensor {

// Elements of 1, 2, 4 or 8 bytes in row-major order, in memory that the view does not own.
// Rows are contiguous: the last stride is 1. `data` need not be aligned.
template <typename Byte>
struct BasicView {
  Byte* data = nullptr;
  int width = 0;
  Dims extent;
  Dims strides;                    // In elements.
  const Device* device = nullptr;  // If it has one, only that device's kernels can reach `data`.

  static BasicView Dense(Byte* data, int width, const Dims& extent, const Device* device = nullptr) {
    Dims strides(extent.size(), 1);
    for (size_t axis = extent.size() - 1; axis > 0; --axis) strides[axis - 1] = strides[axis] * extent[axis];
    return {data, width, extent, strides, device};
  }

  // `box` is in this view's own coordinates and lies inside it.
  BasicView Sub(const Box& box) const {
    int64_t start = 0;
    for (size_t axis = 0; axis < extent.size(); ++axis) start += box.offset[axis] * strides[axis];
    return {data + start * width, width, box.extent, strides, device};
  }

  BasicView<const std::byte> AsConst() const { return {data, width, extent, strides, device}; }
  int64_t elements() const { return Product(extent); }
  int64_t bytes() const { return elements() * width; }
};

using View = BasicView<std::byte>;
using ConstView = BasicView<const std::byte>;

}  // namespace weightsync::tensor

namespace weightsync {
using tensor::BasicView, tensor::ConstView, tensor::View;
}  // namespace weightsync
