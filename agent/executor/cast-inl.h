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
namespace weightsync::HWY_NAMESPACE {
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

// The cast that nearly every trainer needs. It rounds the two halves of each float apart, so that a vector
// holds twice as many.
inline void Float32ToBfloat16(std::byte* __restrict to, const std::byte* __restrict from, int64_t count) {
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<uint8_t> bytes;
  const hn::Repartition<uint16_t, decltype(bytes)> halves;
  const hn::Repartition<int16_t, decltype(bytes)> signed_halves;
  const int64_t step = hn::Lanes(halves);
  const auto one = hn::Set(halves, 1);
  for (; i + step <= count; i += step) {
    const auto* floats = reinterpret_cast<const uint8_t*>(from) + 4 * i;
    const auto first = hn::BitCast(halves, hn::LoadU(bytes, floats));
    const auto second = hn::BitCast(halves, hn::LoadU(bytes, floats + 2 * step));
    const auto low = hn::ConcatEven(halves, second, first);
    const auto high = hn::ConcatOdd(halves, second, first);
    // The average is (low + 0x7fff + odd) / 2, whose top bit is the carry into the high half.
    const auto carry =
        hn::ShiftRight<15>(hn::AverageRound(low, hn::Or(hn::Set(halves, 0x7ffe), hn::And(high, one))));
    const auto size = hn::Or(hn::And(high, hn::Set(halves, 0x7fff)), hn::Min(low, one));
    const auto nan = hn::Gt(hn::BitCast(signed_halves, size), hn::Set(signed_halves, 0x7f80));
    const auto rounded = hn::IfThenElse(hn::RebindMask(halves, nan), hn::Set(halves, cast::kBfloat16NaN),
                                        hn::Add(high, carry));
    hn::StoreU(hn::BitCast(bytes, rounded), bytes, reinterpret_cast<uint8_t*>(to) + 2 * i);
  }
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

}  // namespace weightsync::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
