#include "agent/tensor/grid.h"

#include <algorithm>

namespace weightsync {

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

void Grid::ForEachPart(const Box& other, absl::FunctionRef<void(int64_t)> visit) const {
  VisitFrom(0, 0, other, visit);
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

}  // namespace weightsync
