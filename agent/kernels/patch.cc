#include "agent/kernels/patch.h"

#include "agent/kernels/elements.h"
#include "agent/kernels/runs.h"

namespace weightsync {
namespace {

template <typename T, typename Locate>
void AddDifferences(const Changes& changes, Direction direction, Locate locate) {
  // Locals, because the compiler must assume that a write to the view changes `changes`.
  const int64_t count = changes.count;
  const uint32_t* positions = changes.positions.data();
  const std::byte* differences = changes.differences.data();
  const bool forward = direction == Direction::kForward;
  for (int64_t i = 0; i < count; ++i) {
    std::byte* element = locate(positions[i]);
    const T value = LoadElement<T>(element);
    const T difference = LoadElement<T>(differences, i);
    StoreElement<T>(forward ? value + difference : value - difference, element);
  }
}

template <typename T>
void Patch(const View& view, const Changes& changes, Direction direction) {
  const ConstView layout = view.AsConst();
  const RunCursor runs(layout, layout);
  std::byte* data = view.data;
  if (runs.single_run()) {
    AddDifferences<T>(changes, direction, [data](uint32_t position) { return data + position * sizeof(T); });
    return;
  }
  // Dividing is cheaper than walking the runs, which mispredicts a branch at the end of each.
  const auto length = static_cast<uint32_t>(runs.length());
  AddDifferences<T>(changes, direction, [&runs, data, length](uint32_t position) {
    return data + runs.FirstOffsetOf(position / length) + position % length * sizeof(T);
  });
}

}  // namespace

void PatchElements(const View& view, const Changes& changes, Direction direction) {
  WithElementType(view.width, [&]<typename T>(T) { Patch<T>(view, changes, direction); });
}

}  // namespace weightsync
