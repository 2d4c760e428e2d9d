// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_FUSED_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_FUSED_INL_H_
#undef WEIGHTSYNC_FUSED_INL_H_
#else
#define WEIGHTSYNC_FUSED_INL_H_
#endif

#include <algorithm>
#include <utility>

#include "agent/executor/cast-inl.h"
#include "agent/kernels/diff-inl.h"
#include "agent/kernels/fingerprint-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::kernels::HWY_NAMESPACE {

// A pass takes a box in slabs of at most this many elements, which stay in L1 from one stage to the next.
inline constexpr int64_t kSlabElements = 2048;

// A slab's column keys, and the same in three digits each. CPUs multiply and add 16-bit numbers in one step,
// so three such products cost half of a wide one.
struct SlabKeys {
  static constexpr int kDigitBits = 11;

  void Split() {
    if (std::exchange(split, true)) return;
    for (int place = 0; place < 3; ++place) {
      for (int64_t i = 0, lanes = tile.lanes; i < lanes; ++i)
        digits[place][i] = static_cast<int16_t>((tile.keys[i] >> place * kDigitBits) % (1U << kDigitBits));
    }
  }

  Tile tile;
  HWY_ALIGN_MAX int16_t digits[3][kSlabElements];
  bool split;  // The digits are the tile's.
};

#if HWY_TARGET != HWY_SCALAR
inline constexpr int64_t kFusedGroup = 64;

template <typename T>
bool CanFuse(int64_t columns) {
  return columns % kFusedGroup == 0 && kFusedGroup % hn::Lanes(hn::ScalableTag<T>()) == 0;
}

// A trainer's usual work on rows of 8-bit or 16-bit elements, in one loop: the cast from float32 to bfloat16,
// the fingerprint, and the diff. Stage by stage, the memory would stand idle while the CPU worked on what is
// in cache, which takes a third longer.
template <typename T, bool kCasts, bool kDiffs>
class FusedRows {
 public:
  // The positions of changes go to `positions`, as in ListPositions. `infinity` has the bits of one.
  explicit FusedRows(uint32_t* positions, uint32_t infinity = 0)
      : end_(positions), safe_(static_cast<T>(2 * (infinity - (sizeof(T) == 2 ? 2 : 1)))) {}

  // Casts the row at `from` into `row`, or else takes `row` as it is. Its first element has that `position`.
  // Prefetches from `upcoming` as much as it reads of the tensor. Returns the sum that SumRow would.
  HWY_INLINE uint64_t Run(const SlabKeys& keys, std::byte* row, const std::byte* from,
                          const std::byte* upcoming, const std::byte* previous, uint32_t position) {
    constexpr int64_t kFromWidth = kCasts ? 4 : sizeof(T);
    const int64_t length = keys.tile.lanes;
    const Segment segment{row, previous, kDiffs ? previous + Segment::kMaxBytes : nullptr, length, position};
    const int64_t step = hn::Lanes(Tag16());
    auto sums = hn::Zero(Tag64());
    auto largest = hn::Zero(Own());
    uint32_t* end = end_;
    // Codes change so rarely that most groups have nothing to list. A bit for each says which have.
    [[maybe_unused]] uint64_t changes[kSlabElements / kFusedGroup];
    uint32_t changed = 0;
    for (int64_t i = 0; i < length;) {
      auto low = hn::Zero(Sums()), middle = low, high = low;
      for (const int64_t stop = std::min(length, i + kMostTerms * step); i < stop; i += kFusedGroup) {
        for (int64_t byte = 0; byte < kFusedGroup * kFromWidth; byte += 64)
          __builtin_prefetch(upcoming + i * kFromWidth + byte, 0, 0);
        for (int64_t j = 0; j < kFusedGroup; j += step) {
          if constexpr (kCasts) RoundToBfloat16(row + 2 * (i + j), from + 4 * (i + j), largest);
          const auto lanes = LoadSigned(row + sizeof(T) * (i + j));
          if constexpr (kDiffs && !kCasts && sizeof(T) == 2)
            largest = hn::Max(largest, hn::BitCast(Tag16(), hn::Add(lanes, lanes)));
          AddProducts(lanes, keys.digits[0] + i + j, low);
          AddProducts(lanes, keys.digits[1] + i + j, middle);
          AddProducts(lanes, keys.digits[2] + i + j, high);
        }
        if constexpr (kDiffs && sizeof(T) == 2)
          end = AppendPositions(ChangedBits<T>(segment, i, kFusedGroup), position + i, end);
        if constexpr (kDiffs && sizeof(T) == 1) {
          const size_t group = static_cast<size_t>(i) / kFusedGroup;
          changes[group] = ChangedBits<T>(segment, i, kFusedGroup);
          changed |= uint32_t{changes[group] != 0} << group;
          for (int64_t j = 0; j < kFusedGroup; j += 2 * step) {
            const auto bytes = hn::LoadU(Own(), reinterpret_cast<const uint8_t*>(row) + i + j);
            largest = hn::Max(largest, hn::Add(bytes, bytes));
          }
        }
      }
      sums = hn::Add(hn::Add(sums, Widen(low, 0)), hn::Add(Widen(middle, 1), Widen(high, 2)));
    }
    for (; changed != 0; changed &= changed - 1) {
      const int group = std::countr_zero(changed);
      end = AppendPositions(changes[group], position + group * kFusedGroup, end);
    }
    end_ = end;
    if constexpr (kCasts) exact_ &= !MayHaveHadNaN(largest);
    if constexpr (kCasts || kDiffs) {
      const auto beyond = hn::SaturatedSub(largest, hn::Set(Own(), safe_));
      finite_ &= hn::AllTrue(Own(), hn::Eq(beyond, hn::Zero(Own())));
    }
    return Total(sums) + (1 + kBias) * keys.tile.key_sum;
  }

  // False if a row may have held a NaN. All the results must then be thrown away.
  bool exact() const { return exact_; }
  // With kCasts or kDiffs: true only if every element is finite, which saves a separate pass to check that.
  bool finite() const { return finite_; }
  const uint32_t* end() const { return end_; }

 private:
  using Own = hn::ScalableTag<T>;
  using Signed = hn::ScalableTag<int16_t>;
  using Sums = hn::ScalableTag<int32_t>;
  // The products are of signed numbers, so each element counts for this much less.
  static constexpr uint16_t kBias = sizeof(T) == 2 ? 0x8000 : 0;
  // So many vectors of products can be summed in 32-bit lanes.
  static constexpr int64_t kMostTerms = sizeof(T) == 2 ? 16 : 2048;

  static HWY_INLINE hn::Vec<Signed> LoadSigned(const std::byte* from) {
    const auto* const first = reinterpret_cast<const uint8_t*>(from);
    if constexpr (sizeof(T) == 1) {
      return hn::PromoteTo(Signed(), hn::LoadU(hn::Rebind<uint8_t, Signed>(), first));
    } else {
      const auto bytes = hn::LoadU(hn::ScalableTag<uint8_t>(), first);
      return hn::BitCast(Signed(), hn::Xor(hn::BitCast(Tag16(), bytes), hn::Set(Tag16(), kBias)));
    }
  }

  static HWY_INLINE void AddProducts(hn::Vec<Signed> lanes, const int16_t* digits, hn::Vec<Sums>& sums) {
    auto others = hn::Zero(Sums());
    sums = hn::ReorderWidenMulAccumulate(Sums(), lanes, hn::Load(Signed(), digits), sums, others);
    sums = hn::Add(sums, others);
  }

  static HWY_INLINE hn::Vec<Tag64> Widen(hn::Vec<Sums> sums, int place) {
    const auto weight = hn::Set(Sums(), 1 << place * SlabKeys::kDigitBits);
    const auto odd = hn::BitCast(Sums(), OddLanes(hn::BitCast(Tag32(), sums)));
    return hn::BitCast(Tag64(), hn::Add(hn::MulEven(sums, weight), hn::MulEven(odd, weight)));
  }

  uint32_t* end_;
  T safe_;  // Twice the largest bits, without the sign, that cannot round up to an infinity.
  bool exact_ = true;
  bool finite_ = true;
};
#endif

}  // namespace weightsync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
