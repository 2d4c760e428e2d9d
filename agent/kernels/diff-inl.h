// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_DIFF_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_DIFF_INL_H_
#undef WEIGHTSYNC_DIFF_INL_H_
#else
#define WEIGHTSYNC_DIFF_INL_H_
#endif

#include <algorithm>
#include <bit>
#include <type_traits>

#include "agent/kernels/elements.h"
#include "agent/kernels/kernels.h"
#include "agent/kernels/runs.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// A part of a run, short enough to be in L1 still when its differences are gathered.
struct Segment {
  static constexpr int64_t kMaxBytes = 4096;

  const std::byte* now;
  const std::byte* previous;
  const std::byte* upcoming;  // What a later segment will read of `previous`, to prefetch.
  int64_t length;
  uint32_t position;  // Of its first element.
};

#if HWY_TARGET != HWY_SCALAR
template <typename Tag>
HWY_INLINE hn::Mask<Tag> EqualLanes(Tag tag, const uint8_t* now, const uint8_t* previous) {
  // Loaded as bytes, because a misaligned pointer to a wider type would be undefined behaviour.
  const hn::Repartition<uint8_t, Tag> bytes;
  return hn::Eq(hn::BitCast(tag, hn::LoadU(bytes, now)), hn::BitCast(tag, hn::LoadU(bytes, previous)));
}

// Has a lane for each element that one call of EqualBits compares.
template <typename T>
using StepTag = hn::CappedTag<std::conditional_t<sizeof(T) == 2, uint8_t, T>, 64>;

template <typename T>
HWY_INLINE uint64_t EqualBits(const uint8_t* now, const uint8_t* previous) {
  const StepTag<T> tag;
  uint64_t bits = 0;
  if constexpr (sizeof(T) == 2) {
    // Two vectors narrowed into one: on AVX2 a mask of 16-bit lanes takes PEXT, which is slow before Zen 3.
    const hn::Repartition<T, StepTag<T>> wide;
    const size_t next = hn::Lanes(tag);
    const auto low = hn::BitCast(tag, hn::VecFromMask(wide, EqualLanes(wide, now, previous)));
    const auto high = hn::BitCast(tag, hn::VecFromMask(wide, EqualLanes(wide, now + next, previous + next)));
    hn::StoreMaskBits(tag, hn::MaskFromVec(hn::ConcatEven(tag, high, low)),
                      reinterpret_cast<uint8_t*>(&bits));
  } else {
    hn::StoreMaskBits(tag, EqualLanes(tag, now, previous), reinterpret_cast<uint8_t*>(&bits));
  }
  return bits;
}
#endif

// One bit for each of `length` elements from `start` on, set where they differ. At most 64.
template <typename T>
HWY_INLINE uint64_t ChangedBits(const Segment& segment, int64_t start, int64_t length) {
  const auto* now = reinterpret_cast<const uint8_t*>(segment.now) + start * sizeof(T);
  const auto* previous = reinterpret_cast<const uint8_t*>(segment.previous) + start * sizeof(T);
  for (size_t byte = 0; byte < length * sizeof(T); byte += 64) {
    __builtin_prefetch(segment.upcoming + start * sizeof(T) + byte);
  }
  uint64_t changed = 0;
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  const int64_t step = hn::Lanes(StepTag<T>());
  for (; i + step <= length; i += step)
    changed |= EqualBits<T>(now + i * sizeof(T), previous + i * sizeof(T)) << i;
  if (i > 0) changed ^= ~uint64_t{0} >> (64 - i);
#endif
  for (; i < length; ++i) changed |= uint64_t{LoadElement<T>(now, i) != LoadElement<T>(previous, i)} << i;
  return changed;
}

// Positions are written this many at a time, needed or not. A word rarely holds more changes, so the
// loop's branch predicts well, where a loop over the set bits would miss about once per change.
inline constexpr int kPositionBatch = 4;

// Appends `position` plus the index of each set bit, and may scribble on a batch of entries after them.
HWY_INLINE uint32_t* AppendPositions(uint64_t bits, uint32_t position, uint32_t* out) {
  uint32_t* const end = out + std::popcount(bits);
  do {
    for (int i = 0; i < kPositionBatch; ++i) {
      // With the top bit set the operand is never zero, a case that GCC would branch on.
      *out++ = position + std::countr_zero(bits | uint64_t{1} << 63);
      bits &= bits - 1;
      asm("" : "+r"(out));  // Or GCC gathers the four in a vector, which is slower.
    }
  } while (bits != 0);
  return end;
}

template <typename T>
int64_t CountChanges(const Segment& segment) {
  int64_t count = 0;
  int64_t i = 0;
  for (; i + 64 <= segment.length; i += 64) count += std::popcount(ChangedBits<T>(segment, i, 64));
  return count + std::popcount(ChangedBits<T>(segment, i, segment.length - i));
}

// Appends the positions of the segment's changes. There is room for a batch more than its elements.
template <typename T>
HWY_INLINE uint32_t* ListPositions(const Segment segment, uint32_t* end) {
  int64_t i = 0;
  for (; i + 64 <= segment.length; i += 64)
    end = AppendPositions(ChangedBits<T>(segment, i, 64), segment.position + i, end);
  if (i == segment.length) return end;
  return AppendPositions(ChangedBits<T>(segment, i, segment.length - i), segment.position + i, end);
}

// Lists the segment's changes after the first `listed`, and returns how many it found.
template <typename T>
int64_t ListChanges(const Segment segment, int64_t listed, Changes& changes) {
  uint32_t* const positions = GrowTo(changes.positions, listed + segment.length + kPositionBatch) + listed;
  uint32_t* const end = ListPositions<T>(segment, positions);
  const int64_t count = end - positions;
  std::byte* const differences = GrowTo(changes.differences, (listed + count) * sizeof(T));
  for (int64_t k = 0; k < count; ++k) {
    const uint32_t at = positions[k] - segment.position;
    StoreElement<T>(LoadElement<T>(segment.now, at) - LoadElement<T>(segment.previous, at), differences,
                    listed + k);
  }
  return count;
}

inline constexpr int64_t kCountOnly = -1;

template <typename T>
int64_t DiffElements(const ConstView& now, const ConstView& previous, int64_t limit, Changes& changes) {
  constexpr int64_t kMaxLength = Segment::kMaxBytes / sizeof(T);
  RunCursor runs(now, previous);
  const int64_t length = runs.length();
  // If its start suggests too many changes, counting first saves listing them.
  const Segment sample{now.data, previous.data, previous.data, std::min<int64_t>(length, 256), 0};
  if (limit != kCountOnly && length > 0 && CountChanges<T>(sample) * now.elements() / sample.length > limit) {
    if (const int64_t count = DiffElements<T>(now, previous, kCountOnly, changes); count > limit)
      return count;
  }
  // `previous` comes from DRAM, and the hardware prefetcher stops at page ends and between strided rows.
  RunCursor ahead = runs;
  for (int64_t skipped = 0; skipped < kMaxLength; skipped += length) {
    if (!ahead.Next()) break;
  }

  int64_t count = 0;
  uint32_t position = 0;
  do {
    const std::byte* now_run = now.data + runs.first_offset();
    const std::byte* previous_run = previous.data + runs.second_offset();
    for (int64_t start = 0; start < length; start += kMaxLength) {
      const int64_t end = std::min(start + kMaxLength, length);
      const std::byte* upcoming = end == length
                                      ? previous.data + ahead.second_offset()
                                      : previous_run + std::min(end, length - kMaxLength) * sizeof(T);
      const Segment segment{now_run + start * sizeof(T), previous_run + start * sizeof(T), upcoming,
                            end - start, position};
      if (count > limit) {
        count += CountChanges<T>(segment);
      } else {
        count += ListChanges<T>(segment, count, changes);
      }
      position += segment.length;
    }
    ahead.Next();
  } while (runs.Next());

  changes.width = sizeof(T);
  changes.count = count <= limit ? count : 0;
  return count;
}

}  // namespace weightsync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
