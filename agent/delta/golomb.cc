#include "agent/delta/golomb.h"

#include <bit>

namespace weightsync::delta {
namespace {

constexpr int kOrderBits = 6;
constexpr int kNumberBits = 63;
constexpr size_t kLeastSamples = 16;
constexpr size_t kMostSamples = 64;

struct Code {
  bool exponential;
  int order;
};

int Width(uint64_t number) { return static_cast<int>(std::bit_width(number)); }

// How many bits follow the leading one of number + 2^order.
int SuffixBits(uint64_t number, int order) { return Width(number + (uint64_t{1} << order)) - 1; }

// Rice's code suits random changes, and the exponential code those that cluster or have a long
// tail.
Code Choose(std::span<const uint64_t> numbers) {
  const size_t count = numbers.size();
  const size_t wanted = std::clamp(count / 8, kLeastSamples, kMostSamples);
  const size_t stride = (count + wanted - 1) / wanted;
  const size_t samples = (count + stride - 1) / stride;
  size_t widths = 0;
  for (size_t i = 0; i < count; i += stride) widths += Width(numbers[i]);
  const Code exponential{true, std::max(0, static_cast<int>((widths + samples / 2) / samples) - 1)};
  size_t sampled = 0;
  for (size_t i = 0; i < count; i += stride)
    sampled += 2 * SuffixBits(numbers[i], exponential.order) - exponential.order + 1;

  uint64_t sum = 0;
  uint64_t all = 0;
  for (const uint64_t number : numbers) sum += number, all |= number;
  if (Width(all) > 32) return exponential;
  // For a geometric distribution the best order is the one whose power of two is just under the mean.
  const Code rice{false, std::max(0, Width((sum + sum / 32 + count / 2) / count) - 1)};
  const double mean = static_cast<double>(sum) / static_cast<double>(count);
  const double rice_bits = rice.order + 0.5 + (mean + 0.5) / static_cast<double>(uint64_t{1} << rice.order);
  return rice_bits * static_cast<double>(samples) <= static_cast<double>(sampled) ? rice : exponential;
}

// The prefixes lie together, so a word of them is read by finding its set bits, with no shift between two.
bool TakePrefixes(BitReader& reader, Numbers numbers) {
  uint64_t* out = numbers.data();
  uint64_t* const end = out + numbers.size();
  for (int64_t start = 0;; start -= kWordBits) {
    for (uint64_t word = reader.Peek(kWordBits); word != 0; word &= word - 1) {
      const int64_t one = std::countr_zero(word);
      *out++ = one - start;
      start = one + 1;
      if (out == end) return reader.Skip(start), true;
    }
    if (reader.left() <= kWordBits) return false;
    reader.Skip(kWordBits);
  }
}

// Bits, the lowest first. Only a field of more than kWordBits may lack its value.
struct Field {
  uint64_t value;
  uint64_t bits;
};

// Each Put waits for the last, so the fields of four numbers are joined first, if a word holds them.
template <typename FieldOf, typename PutOne>
void PutFields(std::span<const uint64_t> numbers, BitWriter& out, FieldOf field_of, PutOne put_one) {
  constexpr size_t kGroup = 4;
  size_t i = 0;
  for (; i + kGroup <= numbers.size(); i += kGroup) {
    Field joined{};
#pragma GCC unroll 4
    for (size_t j = 0; j < kGroup; ++j) {
      const Field field = field_of(numbers[i + j]);
      joined = {joined.value | field.value << joined.bits % 64, joined.bits + field.bits};
    }
    if (joined.bits <= kWordBits) {
      out.Put(joined.value, static_cast<int>(joined.bits));
    } else {
      for (size_t j = 0; j < kGroup; ++j) put_one(field_of(numbers[i + j]));
    }
  }
  for (; i < numbers.size(); ++i) put_one(field_of(numbers[i]));
}

template <typename ZerosOf>
void PutPrefixes(std::span<const uint64_t> numbers, BitWriter& out, ZerosOf zeros_of) {
  const auto field_of = [&](uint64_t number) {
    const uint64_t zeros = zeros_of(number);
    return Field{uint64_t{1} << zeros % 64, zeros + 1};
  };
  PutFields(numbers, out, field_of, [&](Field field) { out.PutUnary(field.bits - 1); });
}

template <typename FieldOf>
void PutSuffixes(std::span<const uint64_t> numbers, BitWriter& out, FieldOf field_of) {
  PutFields(numbers, out, field_of,
            [&](Field field) { out.PutWide(field.value, static_cast<int>(field.bits)); });
}

}  // namespace

// Baseline x86-64 is slow to shift and to count bits. ThreadSanitizer would crash in the loader's choice.
#if defined(__x86_64__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
[[gnu::target_clones("arch=x86-64-v3", "default")]]
#endif
[[gnu::flatten]] void
PutList(std::span<const uint64_t> numbers, BitWriter& writer) {
  if (numbers.empty()) return;
  const Code code = Choose(numbers);
  const int order = code.order;
  BitWriter out = writer;
  out.Put(2 * order + (code.exponential ? 1 : 0), 1 + kOrderBits);
  if (code.exponential) {
    PutPrefixes(numbers, out, [=](uint64_t number) { return SuffixBits(number, order) - order; });
    PutSuffixes(numbers, out, [=](uint64_t number) {
      const int bits = SuffixBits(number, order);
      return Field{LowBits(number + (uint64_t{1} << order), bits), static_cast<uint64_t>(bits)};
    });
  } else {
    PutPrefixes(numbers, out, [=](uint64_t number) { return number >> order; });
    PutSuffixes(numbers, out, [=](uint64_t number) {
      return Field{LowBits(number, order), static_cast<uint64_t>(order)};
    });
  }
  writer = out;
}

bool TakeList(BitReader& reader, Numbers numbers) {
  if (numbers.empty()) return true;
  BitReader in = reader;
  if (in.left() < 1 + kOrderBits) return false;
  const bool exponential = in.Take(1) != 0;
  const auto order = static_cast<int>(in.Take(kOrderBits));
  const uint64_t before = in.left();
  if (!TakePrefixes(in, numbers)) return false;
  const uint64_t zeros = before - in.left() - numbers.size();
  if (in.left() < numbers.size() * order + (exponential ? zeros : 0)) return false;

  if (exponential) {
    for (uint64_t& number : numbers) {
      if (number + order > kNumberBits) return false;
      const int bits = static_cast<int>(number) + order;
      number = (in.TakeWide(bits) | uint64_t{1} << bits) - (uint64_t{1} << order);
      if (Width(number) > kNumberBits) return false;
    }
  } else {
    if (order > 32 || Width(zeros) + order > kNumberBits) return false;
    for (uint64_t& number : numbers) number = number << order | in.Take(order);
  }
  reader = in;
  return true;
}

}  // namespace weightsync::delta
