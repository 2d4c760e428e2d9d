// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_CODES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_CODES_INL_H_
#undef WEIGHTSYNC_CODES_INL_H_
#else
#define WEIGHTSYNC_CODES_INL_H_
#endif

#include <algorithm>
#include <type_traits>

#include "agent/executor/cast-inl.h"
#include "agent/executor/codes.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::kernels::HWY_NAMESPACE {

// Contiguous floats, and their factors.
struct FloatRun {
  static constexpr int64_t kGrain = 64;

  const std::byte* floats;
  list::Type type;  // By the time it is encoded, float32 or bfloat16.
  bool narrows;     // They have yet to be rounded to bfloat16.
  const float* factors;
  bool coarse;  // There is a factor for each kGrain floats, which divides the count. Otherwise, for each
                // float.
  int64_t count;
  const std::byte* upcoming;  // As many floats, to prefetch.
};

#if HWY_TARGET != HWY_SCALAR
// codes::Encode, on four vectors at a time.
template <codes::Code kCode, list::Type kType>
class VectorEncoder {
 public:
  // Writes a byte for each float. Returns false if it wrote none, or if there may have been a NaN.
  static HWY_NOINLINE bool Run(const FloatRun run, const codes::Arithmetic arithmetic, const list::Type dtype,
                               uint8_t* codes) {
    const int64_t lanes = hn::Lanes(Floats()), step = 4 * lanes;
    if (run.count < step || FloatRun::kGrain % step != 0 ||
        (kCode != codes::Code::kInt4 && arithmetic.low != -arithmetic.high))
      return false;
    auto nans = hn::Zero(Floats());  // Any NaN spreads to it.
    for (int64_t next = 0; next < run.count; next += step) {
      const int64_t i = std::min(next, run.count - step);  // The last step overlaps the one before it.
      for (int64_t byte = 0; byte < step * kWidth; byte += 64)
        __builtin_prefetch(run.upcoming + i * kWidth + byte);
      auto a = Load(run.floats, i), b = Load(run.floats, i + lanes);
      auto c = Load(run.floats, i + 2 * lanes), d = Load(run.floats, i + 3 * lanes);
      if (kWidth == 4 && run.narrows) {
        nans = hn::Add(nans, hn::MulAdd(a, b, hn::Mul(c, d)));
        a = ToBfloat16(a), b = ToBfloat16(b), c = ToBfloat16(c), d = ToBfloat16(d);
      }
      auto e = hn::Zero(Floats()), f = e, g = e, h = e;
      if (run.coarse) {
        e = f = g = h = hn::Set(Floats(), run.factors[static_cast<size_t>(i) / FloatRun::kGrain]);
      } else {
        e = hn::LoadU(Floats(), run.factors + i), f = hn::LoadU(Floats(), run.factors + i + lanes);
        g = hn::LoadU(Floats(), run.factors + i + 2 * lanes),
        h = hn::LoadU(Floats(), run.factors + i + 3 * lanes);
      }
      if (arithmetic.multiplies) {
        a = hn::Mul(a, e), b = hn::Mul(b, f), c = hn::Mul(c, g), d = hn::Mul(d, h);
      } else {
        a = hn::Div(a, e), b = hn::Div(b, f), c = hn::Div(c, g), d = hn::Div(d, h);
      }
      nans = hn::Add(nans, hn::MulAdd(a, b, hn::Mul(c, d)));
      if (arithmetic.rounds && dtype == list::Type::kBfloat16) {
        a = ToBfloat16(a), b = ToBfloat16(b), c = ToBfloat16(c), d = ToBfloat16(d);
      } else if (arithmetic.rounds) {
        a = ToFloat16(a), b = ToFloat16(b), c = ToFloat16(c), d = ToFloat16(d);
      }
      if (kCode != codes::Code::kInt4 && arithmetic.adds_zero)
        a = PlusZero(a), b = PlusZero(b), c = PlusZero(c), d = PlusZero(d);
      hn::StoreU(CodesOf(a, b, c, d, arithmetic), Bytes(), codes + i);
    }
    return hn::AllTrue(Floats(), hn::Eq(nans, nans));
  }

 private:
  using Floats = hn::ScalableTag<float>;
  using Words = hn::ScalableTag<int32_t>;
  using Bytes = hn::ScalableTag<uint8_t>;
  using FloatVector = hn::Vec<Floats>;
  using WordVector = hn::Vec<Words>;
  static constexpr int64_t kWidth = cast::WidthOf(kType);

  static HWY_INLINE WordVector Word(uint32_t bits) { return hn::Set(Words(), static_cast<int32_t>(bits)); }
  static HWY_INLINE WordVector BitsOf(FloatVector floats) { return hn::BitCast(Words(), floats); }
  static HWY_INLINE FloatVector FloatsOf(WordVector bits) { return hn::BitCast(Floats(), bits); }

  static HWY_INLINE FloatVector Load(const std::byte* floats, int64_t i) {
    const auto* const from = reinterpret_cast<const uint8_t*>(floats) + i * kWidth;
    if constexpr (kWidth == 4) {
      return hn::BitCast(Floats(), hn::LoadU(Bytes(), from));
    } else {
      const hn::Rebind<uint16_t, Words> halves;
      const auto loaded = hn::BitCast(halves, hn::LoadU(hn::Repartition<uint8_t, decltype(halves)>(), from));
      return FloatsOf(hn::ShiftLeft<16>(hn::PromoteTo(Words(), loaded)));
    }
  }

  // It is wrong for a NaN.
  static HWY_INLINE FloatVector ToBfloat16(FloatVector floats) {
    const hn::RebindToUnsigned<Words> tag;
    const auto bits = hn::BitCast(tag, floats);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(tag, 1));
    return hn::BitCast(Floats(),
                       hn::And(hn::Add(hn::Add(bits, hn::Set(tag, 0x7fff)), odd), hn::Set(tag, 0xffff0000)));
  }

  // It is right only well within the range. See codes::SmallFloat.
  static HWY_INLINE FloatVector ToFloat16(FloatVector floats) {
    using Half = codes::SmallFloat<10, -14>;
    const auto size = hn::Min(hn::Abs(floats), hn::Set(Floats(), 1024));
    const auto shift = FloatsOf(hn::Add(ExponentOf<Half>(size), Word(Half::kShift)));
    return hn::CopySignToAbs(hn::Sub(hn::Add(size, shift), shift), floats);
  }

  template <typename Small>
  static HWY_INLINE WordVector ExponentOf(FloatVector floats) {
    return hn::Max(hn::And(BitsOf(floats), Word(0x7f800000)), Word(Small::kLeast));
  }

  // A true sum could be fused with the product before it, and would then keep the sign of one that
  // underflows.
  static HWY_INLINE FloatVector PlusZero(FloatVector floats) {
    return hn::IfThenZeroElse(hn::Eq(floats, hn::Zero(Floats())), floats);
  }

  // A byte from each lane, saturated, in an order that InOrder undoes.
  static HWY_INLINE hn::Vec<Bytes> Narrow(WordVector a, WordVector b, WordVector c, WordVector d) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    return {_mm512_packs_epi16(_mm512_packs_epi32(a.raw, b.raw), _mm512_packs_epi32(c.raw, d.raw))};
#elif HWY_TARGET == HWY_AVX2
    return {_mm256_packs_epi16(_mm256_packs_epi32(a.raw, b.raw), _mm256_packs_epi32(c.raw, d.raw))};
#else
    const hn::ScalableTag<int8_t> all;
    const hn::Half<decltype(all)> half;
    const hn::Half<decltype(half)> quarter;
    return hn::BitCast(Bytes(),
                       hn::Combine(all, hn::Combine(half, hn::DemoteTo(quarter, d), hn::DemoteTo(quarter, c)),
                                   hn::Combine(half, hn::DemoteTo(quarter, b), hn::DemoteTo(quarter, a))));
#endif
  }

  static HWY_INLINE hn::Vec<Bytes> InOrder(hn::Vec<Bytes> bytes) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    return {_mm512_maskz_permutexvar_epi32(
        0xffff, _mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0), bytes.raw)};
#elif HWY_TARGET == HWY_AVX2
    return {_mm256_permutevar8x32_epi32(bytes.raw, _mm256_set_epi32(7, 3, 6, 2, 5, 1, 4, 0))};
#else
    return bytes;
#endif
  }

  static HWY_INLINE WordVector IntegerOf(FloatVector floats, const codes::Arithmetic& arithmetic) {
    floats = hn::Min(hn::Max(floats, hn::Set(Floats(), arithmetic.low)), hn::Set(Floats(), arithmetic.high));
    return hn::And(BitsOf(hn::Add(floats, hn::Set(Floats(), codes::kInt4Shift))), Word(0xf));
  }

  // As Small::Encode, after the clamp.
  template <typename Small>
  static HWY_INLINE WordVector SizeOf(FloatVector floats, float high) {
    const auto size = hn::Min(hn::Abs(floats), hn::Set(Floats(), high));
    const auto exponent = ExponentOf<Small>(size);
    // The shift's lowest byte is even, and makes up for the least exponent.
    const auto shift = hn::Add(exponent, Word(Small::kShift + (0 - (Small::kLeast >> Small::kCut)) % 256));
    return hn::And(hn::Add(BitsOf(hn::Add(size, FloatsOf(shift))), hn::ShiftRight<Small::kCut>(exponent)),
                   Word(0xff));
  }

  static HWY_INLINE hn::Vec<Bytes> CodesOf(FloatVector a, FloatVector b, FloatVector c, FloatVector d,
                                           const codes::Arithmetic& arithmetic) {
    if constexpr (kCode == codes::Code::kInt4) {
      return InOrder(Narrow(IntegerOf(a, arithmetic), IntegerOf(b, arithmetic), IntegerOf(c, arithmetic),
                            IntegerOf(d, arithmetic)));
    } else {
      using Small = std::conditional_t<kCode == codes::Code::kE4M3, codes::E4M3, codes::E2M1>;
      const float high = arithmetic.high;
      const auto sizes = Narrow(SizeOf<Small>(a, high), SizeOf<Small>(b, high), SizeOf<Small>(c, high),
                                SizeOf<Small>(d, high));
      const auto signs = hn::BitCast(Tag16(), Narrow(BitsOf(a), BitsOf(b), BitsOf(c), BitsOf(d)));
      constexpr int kBits = codes::BitsOf(kCode);
      return InOrder(hn::OrAnd(sizes, hn::BitCast(Bytes(), hn::ShiftRight<8 - kBits>(signs)),
                               hn::Set(Bytes(), 1 << (kBits - 1))));
    }
  }
};

template <codes::Code kCode>
bool EncodeVectorsAs(const FloatRun& run, const codes::Arithmetic& arithmetic, list::Type dtype,
                     uint8_t* codes) {
  return run.type == list::Type::kFloat32
             ? VectorEncoder<kCode, list::Type::kFloat32>::Run(run, arithmetic, dtype, codes)
             : VectorEncoder<kCode, list::Type::kBfloat16>::Run(run, arithmetic, dtype, codes);
}
#endif

// Writes a byte for each float.
inline void EncodeRun(const FloatRun& run, codes::Arithmetic arithmetic, list::Type dtype, uint8_t* codes) {
  arithmetic.rounds &= cast::WidthOf(dtype) == 2;
#if HWY_TARGET != HWY_SCALAR
  const auto vectors = arithmetic.code == codes::Code::kE4M3   ? EncodeVectorsAs<codes::Code::kE4M3>
                       : arithmetic.code == codes::Code::kInt4 ? EncodeVectorsAs<codes::Code::kInt4>
                                                               : EncodeVectorsAs<codes::Code::kE2M1>;
  if (vectors(run, arithmetic, dtype, codes)) return;
#endif
  for (int64_t i = 0; i < run.count; ++i) {
    const uint32_t bits = run.type == list::Type::kFloat32 ? LoadElement<uint32_t>(run.floats, i)
                                                           : LoadElement<uint16_t>(run.floats, i);
    const auto value = std::bit_cast<float>(codes::Rounded(bits, run.type, dtype));
    codes[i] = static_cast<uint8_t>(
        codes::Encode(value, run.factors[run.coarse ? i / FloatRun::kGrain : i], arithmetic, dtype));
  }
}

}  // namespace weightsync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
