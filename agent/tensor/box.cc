#include "agent/tensor/box.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace weightsync::tensor {

int64_t Product(const Dims& dims) {
  return std::accumulate(dims.begin(), dims.end(), int64_t{1}, std::multiplies());
}

std::string ToString(const Dims& dims) { return absl::StrCat("[", absl::StrJoin(dims, ", "), "]"); }

int64_t FlatIndex(const Dims& index, const Dims& extent) {
  int64_t flat = 0;
  for (size_t axis = 0; axis < extent.size(); ++axis) flat = flat * extent[axis] + index[axis];
  return flat;
}

Dims Box::IndexOf(int64_t flat) const {
  Dims index = offset;
  for (size_t axis = extent.size(); axis-- > 0; flat /= extent[axis]) index[axis] += flat % extent[axis];
  return index;
}

bool Box::Contains(const Box& inner) const {
  if (inner.offset.size() != offset.size() || inner.extent.size() != extent.size()) return false;
  for (size_t axis = 0; axis < offset.size(); ++axis) {
    // Ordered so that no value of `inner`, which may come from a peer, overflows.
    if (inner.offset[axis] < offset[axis] || inner.extent[axis] < 0 ||
        inner.offset[axis] - offset[axis] > extent[axis] - inner.extent[axis]) {
      return false;
    }
  }
  return true;
}

Box Box::Within(const Box& outer) const {
  Box relative = *this;
  for (size_t axis = 0; axis < offset.size(); ++axis) relative.offset[axis] -= outer.offset[axis];
  return relative;
}

std::string ToString(const Box& box) {
  std::vector<std::string> slices;
  for (size_t axis = 0; axis < box.offset.size(); ++axis)
    slices.push_back(absl::StrCat(box.offset[axis], ":", box.offset[axis] + box.extent[axis]));
  return absl::StrCat("[", absl::StrJoin(slices, ", "), "]");
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box common;
  for (size_t axis = 0; axis < a.offset.size(); ++axis) {
    const int64_t begin = std::max(a.offset[axis], b.offset[axis]);
    const int64_t end = std::min(a.offset[axis] + a.extent[axis], b.offset[axis] + b.extent[axis]);
    if (begin >= end) return std::nullopt;
    common.offset.push_back(begin);
    common.extent.push_back(end - begin);
  }
  return common;
}

std::vector<Box> Cut(const Box& box, int64_t max_elements) {
  std::vector<Box> parts;
  if (box.elements() == 0) return parts;
  const Grid grid(box, max_elements);
  parts.reserve(grid.size());
  for (int64_t number = 0; number < grid.size(); ++number) parts.push_back(grid.Part(number));
  return parts;
}

Grid::Grid(Box box, int64_t max_elements) : box_(std::move(box)) {
  int64_t outer = 1;
  int64_t slice = box_.elements() / box_.extent[0];
  while (slice > max_elements) {
    outer *= box_.extent[axis_];
    slice /= box_.extent[++axis_];
  }
  step_ = std::min(max_elements / slice, box_.extent[axis_]);
  steps_ = (box_.extent[axis_] + step_ - 1) / step_;
  size_ = outer * steps_;
}

Box Grid::Part(int64_t number) const {
  Box part = box_;
  const int64_t at = number % steps_ * step_;
  part.offset[axis_] += at;
  part.extent[axis_] = std::min(step_, box_.extent[axis_] - at);
  number /= steps_;
  for (size_t axis = axis_; axis-- > 0; number /= box_.extent[axis]) {
    part.offset[axis] += number % box_.extent[axis];
    part.extent[axis] = 1;
  }
  return part;
}

void Grid::VisitFrom(size_t axis, int64_t outer, const Box& other,
                     absl::FunctionRef<void(int64_t)> visit) const {
  const int64_t start = other.offset[axis] - box_.offset[axis];
  const int64_t begin = std::max<int64_t>(start, 0);
  const int64_t end = std::min(start + other.extent[axis], box_.extent[axis]);
  if (axis == axis_) {
    for (int64_t i = begin / step_; i * step_ < end; ++i) visit(outer * steps_ + i);
  } else {
    for (int64_t i = begin; i < end; ++i) VisitFrom(axis + 1, outer * box_.extent[axis] + i, other, visit);
  }
}

}  // namespace weightsync::tensor
