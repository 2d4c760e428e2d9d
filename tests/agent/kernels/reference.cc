#include "tests/agent/kernels/reference.h"

#include <algorithm>
#include <cstring>

#include "agent/kernels/keys.h"

namespace weightsync::reference {
namespace {

template <typename Byte>
Byte* Locate(const BasicView<Byte>& view, int64_t position) {
  int64_t offset = 0;
  for (size_t axis = view.extent.size(); axis-- > 0; position /= view.extent[axis]) {
    offset += position % view.extent[axis] * view.strides[axis];
  }
  return view.data + offset * view.width;
}

}  // namespace

uint64_t Get(const ConstView& view, int64_t position) {
  uint64_t bits = 0;
  std::memcpy(&bits, Locate(view, position), view.width);
  return bits;
}

void Set(const View& view, int64_t position, uint64_t bits) {
  std::memcpy(Locate(view, position), &bits, view.width);
}

std::vector<uint64_t> Elements(const ConstView& view) {
  std::vector<uint64_t> elements(view.elements());
  for (int64_t i = 0; i < std::ssize(elements); ++i) elements[i] = Get(view, i);
  return elements;
}

uint64_t Fingerprint(const ConstView& view, const Dims& origin, uint64_t salt) {
  const size_t last = view.extent.size() - 1;
  uint64_t sum = 0;
  for (int64_t position = 0; position < view.elements(); ++position) {
    for (int lane = 0; lane < (view.width == 8 ? 2 : 1); ++lane) {
      uint64_t term = (Get(view, position) >> (32 * lane) & 0xffffffff) + 1;
      int64_t rest = position;
      for (size_t axis = last + 1; axis-- > 0; rest /= view.extent[axis]) {
        const int64_t index = origin[axis] + rest % view.extent[axis];
        term *= axis == last ? kernels::ColumnKey(kernels::AxisSeed(salt, axis, lane), index)
                             : kernels::RowKey(kernels::AxisSeed(salt, axis, 0), index);
      }
      sum += term;
    }
  }
  return sum;
}

kernels::Changes Diff(const ConstView& now, const ConstView& base) {
  kernels::Changes changes{.width = now.width};
  for (int64_t position = 0; position < now.elements(); ++position) {
    const uint64_t difference = Get(now, position) - Get(base, position);
    if (difference == 0) continue;
    ++changes.count;
    changes.positions.push_back(position);
    for (int i = 0; i < now.width; ++i)
      changes.differences.push_back(static_cast<std::byte>(difference >> (8 * i)));
  }
  return changes;
}

bool SameChanges(const kernels::Changes& a, const kernels::Changes& b) {
  return a.width == b.width && a.count == b.count &&
         std::equal(a.positions.begin(), a.positions.begin() + a.count, b.positions.begin()) &&
         std::equal(a.differences.begin(), a.differences.begin() + a.count * a.width, b.differences.begin());
}

}  // namespace weightsync::reference
