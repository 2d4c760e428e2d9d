#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "agent/tensor/box.h"

namespace weightsync {

// Numbers the parts that Cut gives, and computes any one of them without listing them all.
class Grid {
 public:
  // `box` is not empty.
  Grid(Box box, int64_t max_elements);

  int64_t size() const { return size_; }
  Box Part(int64_t number) const;
  // Visits the numbers of the parts that `other` touches, in order. It must touch at least one.
  void ForEachPart(const Box& other, absl::FunctionRef<void(int64_t)> visit) const;

 private:
  void VisitFrom(size_t axis, int64_t outer, const Box& other, absl::FunctionRef<void(int64_t)> visit) const;

  Box box_;
  // A part has one index of each axis before this one, `step_` of this, and all of the later ones.
  size_t axis_ = 0;
  int64_t step_ = 0;
  int64_t steps_ = 0;
  int64_t size_ = 0;
};

}  // namespace weightsync
