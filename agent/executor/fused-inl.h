// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_FUSED_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_FUSED_INL_H_
#undef WEIGHTSYNC_FUSED_INL_H_
#else
#define WEIGHTSYNC_FUSED_INL_H_
#endif

#include "agent/executor/cast-inl.h"
#include "agent/kernels/diff-inl.h"
#include "agent/kernels/fingerprint-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR
inline constexpr int64_t kFusedGroup = 64;

inline bool CanFuse(int64_t columns) {
  return columns % kFusedGroup == 0 && kFusedGroup % hn::Lanes(Tag16()) == 0;
}

// A trainer's usual work on rows of 16-bit elements, in one loop: the cast from float32 to bfloat16, the
// fingerprint, and the diff. Stage by stage, the memory would stand idle while the CPU worked on what is in
// cache, which takes a third longer.
template <bool kCasts, bool kDiffs>
class FusedRows {
 public:
  // The positions of changes go to `positions`, as in ListPositions.
  explicit FusedRows(uint32_t* positions) : end_(positions) {}

  // Casts the row at `from` into `row`, or else takes `row` as it is. Its first element has that `position`.
  // Prefetches from `upcoming` as much as it reads of the tensor. Returns the sum that SumRow would.
  HWY_INLINE uint64_t Run(const Tile& tile, std::byte* row, const std::byte* from, const std::byte* upcoming,
                          const std::byte* base, uint32_t position) {
    constexpr int64_t kFromWidth = kCasts ? 4 : 2;
    const int64_t length = tile.lanes;
    const Segment segment{row, base, kDiffs ? base + Segment::kMaxBytes : nullptr, length, position};
    const int64_t step = hn::Lanes(Tag32());
    auto sums = hn::Zero(Tag64());
    auto largest = hn::Zero(Tag16());
    uint32_t* end = end_;
    for (int64_t i = 0; i < length; i += kFusedGroup) {
      for (int64_t byte = 0; byte < kFusedGroup * kFromWidth; byte += 64)
        __builtin_prefetch(upcoming + i * kFromWidth + byte);
      for (int64_t j = 0; j < kFusedGroup; j += 2 * step) {
        if constexpr (kCasts) RoundToBfloat16(row + 2 * (i + j), from + 4 * (i + j), largest);
        MultiplyAdd<uint16_t>(row, i + j, tile, sums);
        MultiplyAdd<uint16_t>(row, i + j + step, tile, sums);
      }
      if constexpr (kDiffs)
        end = AppendPositions(ChangedBits<uint16_t>(segment, i, kFusedGroup), position + i, end);
    }
    end_ = end;
    exact_ &= !MayHaveHadNaN(largest);
    return Total(sums) + tile.key_sum;
  }

  // False if a row may have held a NaN, in which case nothing that it has given counts.
  bool exact() const { return exact_; }
  const uint32_t* end() const { return end_; }

 private:
  uint32_t* end_;
  bool exact_ = true;
};
#endif

}  // namespace weightsync::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
