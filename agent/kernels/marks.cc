#include "agent/kernels/marks.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "agent/kernels/elements.h"
#include "agent/kernels/runs.h"

namespace weightsync {
namespace {

// A word holds this many bits past any bit of its first byte.
constexpr int64_t kStride = 56;

template <typename T>
void Gather(const ConstView& block, const std::byte* marks, const ConstView& part, Changes& changes) {
  uint32_t* const positions = GrowTo(changes.positions, part.elements());
  std::byte* const values = GrowTo(changes.differences, part.bytes());
  const int64_t mark_bytes = MarkBytes(block.elements());
  int64_t count = 0;
  int64_t position = 0;
  RunCursor runs(part, part);
  do {
    const int64_t first = (part.data - block.data + runs.first_offset()) / int64_t{sizeof(T)};
    for (int64_t done = 0; done < runs.length(); done += kStride) {
      const int64_t at = first + done;
      uint64_t word = 0;
      if (at / 8 + 8 <= mark_bytes) {
        word = LoadElement<uint64_t>(marks + at / 8);
      } else {
        std::memcpy(&word, marks + at / 8, mark_bytes - at / 8);
      }
      word = (word >> (at % 8)) & ((uint64_t{1} << std::min(kStride, runs.length() - done)) - 1);
      for (; word != 0; word &= word - 1) {
        const int bit = std::countr_zero(word);
        positions[count] = position + done + bit;
        StoreElement(LoadElement<T>(block.data, at + bit), values, count++);
      }
    }
    position += runs.length();
  } while (runs.Next());
  changes.width = sizeof(T);
  changes.count = count;
}

}  // namespace

void GatherMarked(const ConstView& block, const std::byte* marks, const Box& part, Changes& changes) {
  WithElementType(block.width, [&]<typename T>(T) { Gather<T>(block, marks, block.Sub(part), changes); });
}

}  // namespace weightsync
