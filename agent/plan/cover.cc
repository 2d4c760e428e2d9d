#include "agent/plan/cover.h"

#include <algorithm>
#include <numeric>

#include "absl/cleanup/cleanup.h"

namespace weightsync::plan {
namespace {

int64_t EndOf(const Box& box, size_t axis) { return box.offset[axis] + box.extent[axis]; }

// Narrows a region to one side of a plane, until the result is dropped.
auto NarrowToSide(Box& region, size_t axis, int64_t at, bool upper) {
  const int64_t offset = region.offset[axis];
  const int64_t extent = region.extent[axis];
  region.offset[axis] = upper ? at : offset;
  region.extent[axis] = upper ? offset + extent - at : at - offset;
  return absl::MakeCleanup([=, &region] {
    region.offset[axis] = offset;
    region.extent[axis] = extent;
  });
}

bool Reaches(const Box& box, size_t axis, int64_t at, bool upper) {
  return upper ? EndOf(box, axis) > at : box.offset[axis] < at;
}

}  // namespace

void Cover::ForEachPart(const Dims& shape, const Box& box, absl::FunctionRef<void(const Part&)> visit) const {
  if (box.elements() == 0) return;
  Box region = Box::Whole(shape);
  VisitFrom(0, region, box, visit);
}

void Cover::VisitFrom(uint32_t index, Box& region, const Box& box,
                      absl::FunctionRef<void(const Part&)> visit) const {
  const Node& node = nodes_[index];
  if (node.upper == 0) return visit({region, node.value, index});
  for (const bool upper : {false, true}) {
    if (!Reaches(box, node.axis, node.value, upper)) continue;
    const auto side = NarrowToSide(region, node.axis, node.value, upper);
    VisitFrom(upper ? node.upper : index + 1, region, box, visit);
  }
}

Survey Surveyor::Run(const Dims& shape, const std::vector<const Box*>& boxes) {
  Survey survey;
  Box region = Box::Whole(shape);
  if (region.elements() == 0) return survey;
  steps_left_ += kStepsPerBox * std::ssize(boxes);
  boxes_ = boxes.data();
  stack_.resize(boxes.size());
  std::iota(stack_.begin(), stack_.end(), 0);
  Divide(region, 0, survey);
  return survey;
}

bool Surveyor::Divide(Box& region, size_t begin, Survey& survey) {
  const size_t end = stack_.size();
  steps_left_ -= static_cast<int64_t>(end - begin);
  survey.tangled = steps_left_ < 0;
  if (begin == end) survey.gap = region;
  if (survey.tangled || survey.gap) return false;

  std::vector<Cover::Node>& nodes = survey.cover.nodes_;
  for (size_t i = begin; i < end; ++i) {
    if (!boxes_[stack_[i]]->Contains(region)) continue;
    steps_left_ -= kStepsPerPart;
    nodes.push_back({0, stack_[i], 0});
    return true;
  }

  const auto [axis, at] = ChoosePlane(region, begin);
  const size_t index = nodes.size();
  nodes.push_back({axis, static_cast<uint32_t>(at), 0});
  for (const bool upper : {false, true}) {
    if (upper) nodes[index].upper = nodes.size();
    for (size_t i = begin; i < end; ++i) {
      const uint32_t box = stack_[i];
      if (Reaches(*boxes_[box], axis, at, upper)) stack_.push_back(box);
    }
    const auto side = NarrowToSide(region, axis, at, upper);
    if (!Divide(region, end, survey)) return false;
    stack_.resize(end);
  }
  return true;
}

// The middle one of the boxes' edges, on the axis where that cuts the fewest boxes. Each cut halves an axis's
// edges, which bounds the depth.
Surveyor::Plane Surveyor::ChoosePlane(const Box& region, size_t begin) {
  Plane best{};
  size_t fewest = SIZE_MAX;
  for (uint32_t axis = 0; axis < region.offset.size() && fewest > 0; ++axis) {
    edges_.clear();
    for (size_t i = begin; i < stack_.size(); ++i) {
      const Box& box = *boxes_[stack_[i]];
      if (box.offset[axis] > region.offset[axis]) edges_.push_back(box.offset[axis]);
      if (EndOf(box, axis) < EndOf(region, axis)) edges_.push_back(EndOf(box, axis));
    }
    if (edges_.empty()) continue;
    const auto middle = edges_.begin() + std::ssize(edges_) / 2;
    std::ranges::nth_element(edges_, middle);
    size_t cut = 0;
    for (size_t i = begin; i < stack_.size(); ++i) {
      const Box& box = *boxes_[stack_[i]];
      cut += box.offset[axis] < *middle && *middle < EndOf(box, axis) ? 1 : 0;
    }
    if (cut < fewest) best = {axis, *middle};
    fewest = std::min(fewest, cut);
  }
  return best;
}

}  // namespace weightsync::plan
