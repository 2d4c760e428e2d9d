// Highway includes this file once per target, so its guard toggles.
#if defined(WEIGHTSYNC_ENCODE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef WEIGHTSYNC_ENCODE_INL_H_
#undef WEIGHTSYNC_ENCODE_INL_H_
#else
#define WEIGHTSYNC_ENCODE_INL_H_
#endif

#include <algorithm>
#include <utility>
#include <vector>

#include "agent/executor/cast-inl.h"
#include "agent/executor/executor.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace weightsync::kernels::HWY_NAMESPACE {

// Contiguous floats, with a factor for each.
struct FloatRun {
  const std::byte* floats;
  list::Type type;  // float32 or bfloat16.
  bool narrows;     // They have yet to be rounded to bfloat16.
  const float* factors;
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
    if (run.count < step) return false;
    auto nans = hn::Zero(Floats());
    for (int64_t next = 0; next < run.count; next += step) {
      const int64_t i = std::min(next, run.count - step);  // The last step overlaps the one before it.
      for (int64_t byte = 0; byte < step * kWidth; byte += 64)
        __builtin_prefetch(run.upcoming + i * kWidth + byte);
      auto products = hn::Zero(Floats());
      const auto a = EncodeAt(run, i, arithmetic, dtype, products);
      const auto b = EncodeAt(run, i + lanes, arithmetic, dtype, products);
      const auto c = EncodeAt(run, i + 2 * lanes, arithmetic, dtype, products);
      const auto d = EncodeAt(run, i + 3 * lanes, arithmetic, dtype, products);
      hn::StoreU(LowBytes(a, b, c, d), Bytes(), codes + i);
      nans = hn::Add(nans, products);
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

  // The code is in each lane's lowest byte. A NaN in a float or in its result leaves one in `products`.
  static HWY_INLINE WordVector EncodeAt(const FloatRun& run, int64_t i, const codes::Arithmetic& arithmetic,
                                        list::Type dtype, FloatVector& products) {
    const auto loaded = Load(run.floats, i), factor = hn::LoadU(Floats(), run.factors + i);
    auto value = kWidth == 4 && run.narrows ? ToBfloat16(loaded) : loaded;
    value = arithmetic.multiplies ? hn::Mul(value, factor) : hn::Div(value, factor);
    products = hn::MulAdd(loaded, value, products);
    if (arithmetic.rounds) value = dtype == list::Type::kBfloat16 ? ToBfloat16(value) : ToFloat16(value);
    value = hn::Min(hn::Max(value, hn::Set(Floats(), arithmetic.low)), hn::Set(Floats(), arithmetic.high));
    if constexpr (kCode == codes::Code::kInt4) {
      return BitsOf(hn::Add(value, hn::Set(Floats(), codes::kInt4Shift)));
    } else {
      using Small = std::conditional_t<kCode == codes::Code::kE4M3, codes::E4M3, codes::E2M1>;
      constexpr int kSignBit = codes::BitsOf(kCode) - 1;
      if (arithmetic.adds_zero) value = hn::Add(value, hn::Zero(Floats()));
      const auto exponent = ExponentOf<Small>(value);
      // The shift's lowest byte is even, and makes up for the least exponent.
      const auto shift = hn::Add(exponent, Word(Small::kShift + (0 - (Small::kLeast >> Small::kCut)) % 256));
      const auto code =
          hn::Add(BitsOf(hn::Add(hn::Abs(value), FloatsOf(shift))), hn::ShiftRight<Small::kCut>(exponent));
      return hn::OrAnd(code, hn::ShiftRight<31>(BitsOf(value)), Word(1 << kSignBit));
    }
  }

  static HWY_INLINE hn::Vec<Bytes> LowBytes(WordVector a, WordVector b, WordVector c, WordVector d) {
    const Tag16 halves;
    const auto first = hn::ConcatEven(halves, hn::BitCast(halves, b), hn::BitCast(halves, a));
    const auto second = hn::ConcatEven(halves, hn::BitCast(halves, d), hn::BitCast(halves, c));
    return hn::ConcatEven(Bytes(), hn::BitCast(Bytes(), second), hn::BitCast(Bytes(), first));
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
    codes[i] = static_cast<uint8_t>(codes::Encode(value, run.factors[i], arithmetic, dtype));
  }
}

// Makes the codes of encoded tasks. Its buffers hold a row, or a few rows that have gaps.
class Encoder {
 public:
  // Writes the task's box to `dense`.
  void Run(const executor::Task& task, std::byte* dense) {
    const executor::Encoding& encoding = *task.encoding;
    const int64_t packing = codes::PackingOf(encoding.arithmetic.code);
    const int64_t groups = encoding.tail == 0 ? 1 : task.extent[task.axes - 2];
    const int64_t row_elements = groups * task.extent[task.axes - 1];
    // Whole groups follow one another in a row of floats.
    const int64_t elements =
        task.extent[task.axes - 1] == encoding.tail ? row_elements : row_elements / groups;
    for (int64_t part = 0; part * elements < row_elements; ++part) {
      executor::Blocks blocks = encoding.blocks;
      const int64_t first = part * encoding.tail * packing;
      blocks.Narrow(blocks.axes - 1, first, std::min(elements * packing, blocks.columns().extent - first));
      EncodeRows(blocks, encoding.arithmetic, dense + part * elements * task.width, elements * task.width,
                 row_elements * task.width);
    }
  }

 private:
  static constexpr int64_t kBandRows = 32;
  static constexpr int64_t kAheadBytes = 4096;

  // Each row gives `bytes`, and those of the next are `apart` bytes on.
  void EncodeRows(const executor::Blocks& blocks, const codes::Arithmetic& arithmetic, std::byte* out,
                  int64_t bytes, int64_t apart) {
    const executor::Blocks::Axis &across = blocks.columns(), &down = blocks.axis[blocks.axes - 2];
    const int64_t row_bytes = int64_t{across.extent} * blocks.width();
    const bool packs = codes::BitsOf(arithmetic.code) == 4;
    uint8_t* const nibbles = packs ? GrowTo(nibbles_, 2 * bytes) : nullptr;
    if (packs) std::fill(nibbles + across.extent, nibbles + 2 * bytes, 0);
    uint64_t spread = 0;  // The row of the table that `factors_` has.
    for (uint32_t row = 0, rows = blocks.rows(); row < rows; ++row, out += apart) {
      const auto [address, entries] = blocks.RowAt(row);
      // NOLINTBEGIN(*-int-to-ptr)
      if (std::exchange(spread, entries) != entries)
        Spread(across, reinterpret_cast<const std::byte*>(entries));
      const auto* floats = reinterpret_cast<const std::byte*>(address);
      // NOLINTEND(*-int-to-ptr)
      const std::byte* upcoming =
          floats + (down.stride == across.extent ? kAheadBytes : down.stride * blocks.width());
      if (across.stride != 1) {
        const int64_t index = row % down.extent;
        if (index % kBandRows == 0) GatherBand(blocks, floats, std::min(kBandRows, down.extent - index));
        upcoming = floats = band_.data() + index % kBandRows * row_bytes;
      }
      EncodeRun(RunOf(blocks, floats, upcoming), arithmetic, blocks.dtype,
                packs ? nibbles : reinterpret_cast<uint8_t*>(out));
      if (packs) Pack(nibbles, bytes, reinterpret_cast<uint8_t*>(out));
    }
  }

  // `block` is a constant for the sizes that are too short to pay for a loop.
  template <typename Size>
  HWY_INLINE void SpreadWhole(const std::byte* entries, int64_t stride, Size block, int64_t count,
                              float* __restrict factors) {
    for (int64_t i = 0; i < count; ++i) {
      const auto factor = LoadElement<float>(entries, i * stride);
      for (int64_t j = 0; j < block; ++j) factors[i * block + j] = factor;
    }
  }

  // Gives each column its block's factor.
  void Spread(const executor::Blocks::Axis& axis, const std::byte* entries) {
    const int64_t block = axis.block, columns = axis.extent, stride = axis.table_stride;
    const int64_t head = std::min(columns, block - axis.phase);
    const int64_t whole = (columns - head) / block, rest = (columns - head) % block;
    float* const factors = GrowTo(factors_, columns);
    SpreadWhole(entries, stride, head, 1, factors);
    entries += stride * sizeof(float);
    if (block == 16) {
      SpreadWhole(entries, stride, std::integral_constant<int64_t, 16>(), whole, factors + head);
    } else if (block == 32) {
      SpreadWhole(entries, stride, std::integral_constant<int64_t, 32>(), whole, factors + head);
    } else {
      SpreadWhole(entries, stride, block, whole, factors + head);
    }
    if (rest > 0)
      SpreadWhole(entries + whole * stride * sizeof(float), stride, rest, 1, factors + columns - rest);
  }

  void GatherBand(const executor::Blocks& blocks, const std::byte* first, int64_t rows) {
    const executor::Task shape{.axes = 2, .extent = {rows, blocks.columns().extent}};
    const int64_t dense[] = {shape.extent[1], 1};
    const int64_t strides[] = {blocks.axis[blocks.axes - 2].stride, blocks.columns().stride};
    CopyBox(shape, blocks.width(), GrowTo(band_, rows * dense[0] * blocks.width()), dense, first, strides);
  }

  // The usual types are read where they are. Others are first rounded, and made float32.
  FloatRun RunOf(const executor::Blocks& blocks, const std::byte* floats, const std::byte* upcoming) {
    using list::Type;
    const int64_t count = blocks.columns().extent;
    const bool usual = blocks.type == Type::kFloat32 || blocks.type == Type::kBfloat16;
    if (usual && blocks.dtype != Type::kFloat16)
      return {floats, blocks.type, blocks.dtype == Type::kBfloat16, factors_.data(), count, upcoming};
    const Type kept = cast::WidthOf(blocks.dtype) == 2 ? blocks.dtype : blocks.type;
    std::byte* const wide = GrowTo(rounded_, count * (sizeof(float) + sizeof(uint16_t)));
    if (const CastRun narrow = FindCast(blocks.type, kept)) {
      narrow(wide + count * sizeof(float), floats, count);
      floats = wide + count * sizeof(float);
    }
    FindCast(kept, Type::kFloat32)(wide, floats, count);
    return {wide, Type::kFloat32, false, factors_.data(), count, upcoming};
  }

  static void Pack(const uint8_t* __restrict nibbles, int64_t bytes, uint8_t* __restrict out) {
    for (int64_t i = 0; i < bytes; ++i) {
      const auto pair = LoadElement<uint16_t>(nibbles, i);
      out[i] = static_cast<uint8_t>(pair | pair >> 4);
    }
  }

  std::vector<float> factors_;
  std::vector<std::byte> band_;
  std::vector<std::byte> rounded_;
  std::vector<uint8_t> nibbles_;
};

}  // namespace weightsync::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
