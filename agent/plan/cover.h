#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "agent/tensor/box.h"

namespace weightsync::plan {

// A tensor, halved again and again until each part lies inside one of some boxes. The usual shardings give
// one part for each box.
class Cover {
 public:
  struct Part {
    const Box& box;
    uint32_t of;      // The index of a box that holds it.
    uint32_t number;  // It rises from one part to the next.
  };

  // Visits the parts that `box` touches, in order, and spends no time on the others.
  void ForEachPart(const Dims& shape, const Box& box, absl::FunctionRef<void(const Part&)> visit) const;

 private:
  friend class Surveyor;

  // A cut is followed by its lower side.
  struct Node {
    uint32_t axis;
    uint32_t value;  // Where a cut is, or the box of a part.
    uint32_t upper;  // Zero for a part.
  };

  void VisitFrom(uint32_t index, Box& region, const Box& box,
                 absl::FunctionRef<void(const Part&)> visit) const;

  std::vector<Node> nodes_;
};

struct Survey {
  Cover cover;             // Of no use if there is a gap or a tangle.
  std::optional<Box> gap;  // A box that none of the boxes touches.
  bool tangled = false;
};

// What to say of a tangle, after naming the shards.
inline constexpr char kTangled[] =
    " cross one another too often to be planned. Make them disjoint or identical.";

// Finds the covers of one rank group's tensors. Boxes that cross can need a number of parts that is
// exponential in the axes, so it gives up once its work is out of proportion to the number of boxes.
class Surveyor {
 public:
  // The boxes lie inside `shape`, and are not empty.
  Survey Run(const Dims& shape, const std::vector<const Box*>& boxes);

 private:
  struct Plane {
    uint32_t axis;
    int64_t at;
  };

  // Both take the boxes that touch `region`: those in `stack_` from `begin` on.
  bool Divide(Box& region, size_t begin, Survey& survey);
  Plane ChoosePlane(const Box& region, size_t begin);

  // A step is one box looked at in one region. Disjoint boxes take about one for each halving.
  static constexpr int64_t kStepsPerBox = 64;
  static constexpr int64_t kStepsPerPart = 16;
  int64_t steps_left_ = 1 << 22;

  const Box* const* boxes_ = nullptr;
  std::vector<uint32_t> stack_;
  std::vector<int64_t> edges_;
};

}  // namespace weightsync::plan
