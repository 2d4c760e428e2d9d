#pragma once

#include <optional>
#include <vector>

#include "agent/tensor/box.h"

namespace weightsync {

struct Part {
  Box box;
  size_t of;  // The index of the box that this is a part of.
};

// Disjoint parts that together hold every element of `boxes`, which are not empty.
std::vector<Part> Disjoint(const std::vector<Box>& boxes);

// A box of `whole` that none of `boxes` touches, if they do not cover it. They lie inside it.
std::optional<Box> FindGap(const Box& whole, const std::vector<Box>& boxes);

}  // namespace weightsync
