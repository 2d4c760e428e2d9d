#include "agent/kernels/patch.h"

#include "agent/kernels/elements.h"
#include "agent/kernels/runs.h"

namespace weightsync {
namespace {

template <typename T>
void Patch(const View& view, const Changes& changes, Direction direction) {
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

void PatchElements(const View& view, const Changes& changes, Direction direction) {
  WithElementType(view.width, [&]<typename T>(T) { Patch<T>(view, changes, direction); });
}

}  // namespace weightsync
