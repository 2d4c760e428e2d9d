#include "agent/kernels/runs.h"

#include <cstring>

namespace weightsync {

RunCursor::RunCursor(const ConstView& first, const ConstView& second) {
  for (size_t axis = first.extent.size(); axis-- > 0;) {
    const int64_t extent = first.extent[axis];
    if (extent == 1) continue;
    if (axes_.empty() && first.strides[axis] == length_ && second.strides[axis] == length_) {
      length_ *= extent;
    } else {
      axes_.push_back({extent, first.strides[axis] * first.width, second.strides[axis] * second.width});
    }
  }
}

void CopyRuns(const View& to, const ConstView& from) {
  RunCursor runs(to.AsConst(), from);
  const size_t bytes = runs.length() * to.width;
  do {
    std::memcpy(to.data + runs.first_offset(), from.data + runs.second_offset(), bytes);
  } while (runs.Next());
}

bool EqualRuns(const ConstView& first, const ConstView& second) {
  RunCursor runs(first, second);
  const size_t bytes = runs.length() * first.width;
  do {
    if (std::memcmp(first.data + runs.first_offset(), second.data + runs.second_offset(), bytes) != 0)
      return false;
  } while (runs.Next());
  return true;
}

}  // namespace weightsync
