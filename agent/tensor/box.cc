#include "agent/tensor/box.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "agent/tensor/grid.h"

namespace weightsync {

int64_t Product(const Dims& dims) {
  int64_t product = 1;
  for (int64_t dim : dims) product *= dim;
  return product;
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
  for (size_t axis = 0; axis < box.offset.size(); ++axis) {
    slices.push_back(absl::StrCat(box.offset[axis], ":", box.offset[axis] + box.extent[axis]));
  }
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

}  // namespace weightsync
