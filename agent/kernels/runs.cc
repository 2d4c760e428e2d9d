#include "agent/kernels/runs.h"

#include <cstring>

#include "agent/kernels/elements.h"

namespace weightsync::kernels {
namespace {

template <typename T>
void PatchAs(const View& view, const Changes& changes, Direction direction) {
  // Locals, because the compiler must assume that a write to the view changes `changes`.
  const int64_t count = changes.count;
  const uint32_t* positions = changes.positions.data();
  const std::byte* differences = changes.differences.data();
  const bool forward = direction != Direction::kBackward;
  const T kept = direction == Direction::kSet ? 0 : ~T{0};

  const ConstView layout = view.AsConst();
  RunCursor runs(layout, layout);
  const int64_t length = runs.length();
  int64_t i = 0;
  for (int64_t start = 0; i < count; start += length, runs.Next()) {
    std::byte* run = view.data + runs.first_offset();
    for (; i < count && positions[i] < start + length; ++i) {
      const int64_t at = positions[i] - start;
      const T value = LoadElement<T>(run, at) & kept;
      const T difference = LoadElement<T>(differences, i);
      StoreElement<T>(forward ? value + difference : value - difference, run, at);
    }
  }
}

}  // namespace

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

bool HostKernels::Equal(const ConstView& first, const ConstView& second) const {
  RunCursor runs(first, second);
  const size_t bytes = runs.length() * first.width;
  do {
    if (std::memcmp(first.data + runs.first_offset(), second.data + runs.second_offset(), bytes) != 0)
      return false;
  } while (runs.Next());
  return true;
}

void HostKernels::Patch(const View& view, const Changes& changes, Direction direction) const {
  WithElementType(view.width, [&]<typename T>(T) { PatchAs<T>(view, changes, direction); });
}

}  // namespace weightsync::kernels
