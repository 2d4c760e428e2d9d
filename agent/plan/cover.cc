#include "agent/plan/cover.h"

#include <algorithm>
#include <numeric>

namespace weightsync {
namespace {

void Remove(std::vector<Box>& boxes, const Box& hole) {
  std::vector<Box> rest;
  for (const Box& box : boxes) {
    for (Box& part : Subtract(box, hole)) rest.push_back(std::move(part));
  }
  boxes = std::move(rest);
}

}  // namespace

std::vector<Part> Disjoint(const std::vector<Box>& boxes) {
  std::vector<size_t> order(boxes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](size_t a, size_t b) { return boxes[a] < boxes[b]; });

  // A sweep along the first axis, which is the one that trainers cut most finely.
  std::vector<Part> parts;
  std::vector<const Box*> open;
  for (size_t index : order) {
    const Box& box = boxes[index];
    std::erase_if(open,
                  [&](const Box* other) { return other->offset[0] + other->extent[0] <= box.offset[0]; });
    std::vector<Box> fresh = {box};
    for (const Box* other : open) {
      if (Intersect(box, *other)) Remove(fresh, *other);
    }
    if (!fresh.empty()) open.push_back(&box);
    for (Box& part : fresh) parts.push_back({std::move(part), index});
  }
  return parts;
}

std::optional<Box> FindGap(const Box& whole, const std::vector<Box>& boxes) {
  const std::vector<Part> parts = Disjoint(boxes);
  int64_t covered = 0;
  for (const Part& part : parts) covered += part.box.elements();
  if (covered == whole.elements()) return std::nullopt;
  std::vector<Box> gaps = {whole};
  for (const Part& part : parts) Remove(gaps, part.box);
  return gaps.front();
}

}  // namespace weightsync
