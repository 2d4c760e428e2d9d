#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"

namespace weightsync::tensor {

// One number per axis. The agent treats a scalar as a tensor of shape [1], so this is never empty.
using Dims = absl::InlinedVector<int64_t, 4>;

int64_t Product(const Dims& dims);
std::string ToString(const Dims& dims);
// An element's place in the row-major order of `extent`.
int64_t FlatIndex(const Dims& index, const Dims& extent);

// An axis-aligned part of a canonical tensor.
struct Box {
  Dims offset;
  Dims extent;

  static Box Whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

  int64_t elements() const { return Product(extent); }
  // The canonical index of the box's element number `flat`.
  Dims IndexOf(int64_t flat) const;
  bool Contains(const Box& inner) const;
  // This box in the coordinates of `outer`.
  Box Within(const Box& outer) const;

  bool operator==(const Box&) const = default;
  bool operator<(const Box& other) const {
    return offset != other.offset ? offset < other.offset : extent < other.extent;
  }
  template <typename H>
  friend H AbslHashValue(H state, const Box& box) {
    return H::combine(std::move(state), box.offset, box.extent);
  }
};

// As slices: "[0:4, 8:16]".
std::string ToString(const Box& box);

// Nothing if the boxes share no element. They have the same number of axes.
std::optional<Box> Intersect(const Box& a, const Box& b);

// Cuts `box` into parts of at most `max_elements`, each contiguous in the box's row-major order.
std::vector<Box> Cut(const Box& box, int64_t max_elements);

// Numbers the parts that Cut gives, and computes any one of them without listing them all.
class Grid {
 public:
  // `box` is not empty.
  Grid(Box box, int64_t max_elements);

  int64_t size() const { return size_; }
  Box Part(int64_t number) const;
  // Visits the numbers of the parts that `other` touches, in order. It must touch at least one.
  void ForEachPart(const Box& other, absl::FunctionRef<void(int64_t)> visit) const {
    VisitFrom(0, 0, other, visit);
  }

 private:
  void VisitFrom(size_t axis, int64_t outer, const Box& other, absl::FunctionRef<void(int64_t)> visit) const;

  Box box_;
  // A part has one index of each axis before this one, `step_` of this, and all of the later ones.
  size_t axis_ = 0;
  int64_t step_ = 0;
  int64_t steps_ = 0;
  int64_t size_ = 0;
};

}  // namespace weightsync::tensor

namespace weightsync {
using tensor::Box, tensor::Cut, tensor::Dims, tensor::FlatIndex, tensor::Grid, tensor::Intersect,
    tensor::Product, tensor::ToString;
}  // namespace weightsync
