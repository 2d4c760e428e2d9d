// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_CAST_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_CAST_INL_H_
#undef WEIGHTSYNC_CAST_INL_H_
#else
#define WEIGHTSYNC_CAST_INL_H_
#endif

#include <type_traits>

#include "agent/executor/cast.h"
#include "agent/kernels/elements.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Casts `count` consecutive elements.
using CastRun = void (*)(std::byte* to, const std::byte* from, int64_t count);

template <list::Type kType>
using BitsOf = std::conditional_t<cast::WidthOf(kType) == 2, uint16_t,
                                  std::conditional_t<cast::WidthOf(kType) == 4, uint32_t, uint64_t>>;

// A plain loop, which the compiler vectorises for each target, so that each cast has one definition.
template <list::Type kFrom, list::Type kTo>
void CastElements(std::byte* __restrict to, const std::byte* __restrict from, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    StoreElement(static_cast<BitsOf<kTo>>(cast::Cast(LoadElement<BitsOf<kFrom>>(from, i), kFrom, kTo)), to,
                 i);
}

#if HWY_TARGET != HWY_SCALAR
using Tag16 = hn::ScalableTag<uint16_t>;

// The cast that nearly every trainer needs, for a vector of results. It rounds the two halves of each float
// apart, so that a vector holds twice as many. It is wrong for a NaN, which `largest` then shows.
HWY_INLINE void RoundToBfloat16(std::byte* to, const std::byte* from, hn::Vec<Tag16>& largest) {
  const Tag16 halves;
  const hn::Repartition<uint8_t, Tag16> bytes;
  const auto* floats = reinterpret_cast<const uint8_t*>(from);
  const auto first = hn::BitCast(halves, hn::LoadU(bytes, floats));
  const auto second = hn::BitCast(halves, hn::LoadU(bytes, floats + hn::Lanes(bytes)));
#if HWY_TARGET == HWY_AVX2
  // A move from one half of a register to the other is dear, so that is done once, to the result.
  const __m256i apart = _mm256_broadcastsi128_si256(_mm_set_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100));
  const __m256i firsts = _mm256_shuffle_epi8(first.raw, apart),
                seconds = _mm256_shuffle_epi8(second.raw, apart);
  const hn::Vec<Tag16> low{_mm256_unpacklo_epi64(firsts, seconds)},
      high{_mm256_unpackhi_epi64(firsts, seconds)};
#else
  const auto low = hn::ConcatEven(halves, second, first);
  const auto high = hn::ConcatOdd(halves, second, first);
#endif
  const auto one = hn::Set(halves, 1);
  largest = hn::Max(largest, hn::Add(high, high));  // Without the sign.
  // It rounds up past the middle, and an odd high half moves a tie past it. AverageRound overflows on SVE.
  const auto past = hn::SaturatedSub(hn::Or(low, hn::And(high, one)), hn::Set(halves, 0x8000));
  auto rounded = hn::Add(high, hn::Min(past, one));
#if HWY_TARGET == HWY_AVX2
  rounded.raw = _mm256_permute4x64_epi64(rounded.raw, 0b11'01'10'00);
#endif
  hn::StoreU(hn::BitCast(bytes, rounded), bytes, reinterpret_cast<uint8_t*>(to));
}

HWY_INLINE bool MayHaveHadNaN(hn::Vec<Tag16> largest) {
  const Tag16 halves;
  return !hn::AllTrue(halves, hn::Eq(hn::SaturatedSub(largest, hn::Set(halves, 0xfeff)), hn::Zero(halves)));
}
#endif

inline void Float32ToBfloat16(std::byte* __restrict to, const std::byte* __restrict from, int64_t count) {
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  auto largest = hn::Zero(Tag16());
  const int64_t step = hn::Lanes(Tag16());
  for (; i + step <= count; i += step) RoundToBfloat16(to + 2 * i, from + 4 * i, largest);
  // The last vector overlaps the one before it. In a short row, a scalar tail would cost more than the rest.
  if (i > 0 && i < count) RoundToBfloat16(to + 2 * (count - step), from + 4 * (count - step), largest);
  if (i > 0) i = count;
  if (MayHaveHadNaN(largest)) i = 0;
  if (i == count) return;
#endif
  CastElements<list::Type::kFloat32, list::Type::kBfloat16>(to + 2 * i, from + 4 * i, count - i);
}

template <list::Type kFrom>
CastRun CastFrom(list::Type to) {
  using list::Type;
  return to == Type::kFloat16    ? CastElements<kFrom, Type::kFloat16>
         : to == Type::kBfloat16 ? CastElements<kFrom, Type::kBfloat16>
         : to == Type::kFloat32  ? CastElements<kFrom, Type::kFloat32>
                                 : CastElements<kFrom, Type::kFloat64>;
}

// Null if the types are the same.
inline CastRun FindCast(list::Type from, list::Type to) {
  using list::Type;
  if (from == to) return nullptr;
  if (from == Type::kFloat32 && to == Type::kBfloat16) return Float32ToBfloat16;
  return from == Type::kFloat16    ? CastFrom<Type::kFloat16>(to)
         : from == Type::kBfloat16 ? CastFrom<Type::kBfloat16>(to)
         : from == Type::kFloat32  ? CastFrom<Type::kFloat32>(to)
                                   : CastFrom<Type::kFloat64>(to);
}

}  // namespace weightsync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
