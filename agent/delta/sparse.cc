// The encodings that carry only the changes: their positions, and then their differences or their values.

#include <bit>

#include "absl/container/fixed_array.h"
#include "absl/strings/str_cat.h"
#include "agent/delta/frame.h"
#include "agent/delta/golomb.h"
#include "agent/delta/values.h"
#include "agent/kernels/elements.h"

namespace weightsync::delta {
namespace {

// For a small piece, the heap would take longer than the code.
constexpr size_t kStackBytes = 16 << 10;

struct Scratch {
  std::vector<uint64_t> numbers;
  std::vector<uint32_t> large;  // Which changes are neither +1 nor -1.
  std::vector<uint8_t> bits;
  std::vector<uint8_t> plane;
};

Scratch& ThreadScratch() {
  thread_local Scratch scratch;
  return scratch;
}

Numbers Room(size_t count, Scratch& scratch) { return {kernels::GrowTo(scratch.numbers, count), count}; }

void PutGaps(std::span<const uint32_t> rising, BitWriter& writer, Scratch& scratch) {
  if (rising.empty()) return;
  const Numbers gaps = Room(rising.size(), scratch);
  gaps[0] = rising[0];
  for (size_t i = 1; i < gaps.size(); ++i) gaps[i] = rising[i] - rising[i - 1] - 1;
  PutList(gaps, writer);
}

// Fills `rising`. False unless the gaps give that many indices, all below `end`.
bool TakeGaps(BitReader& reader, uint64_t end, std::span<uint32_t> rising, Scratch& scratch) {
  const Numbers gaps = Room(rising.size(), scratch);
  if (!TakeList(reader, gaps)) return false;
  uint64_t next = 0;
  uint64_t all = 0;
  for (size_t i = 0; i < gaps.size(); ++i) {
    all |= gaps[i];
    rising[i] = next + gaps[i];
    next += gaps[i] + 1;
  }
  return all <= UINT32_MAX && next <= end;
}

template <typename T>
T SignOf(T difference) {
  return difference >> (8 * sizeof(T) - 1);
}

// Negates `value` if `sign` is 1, with no branch.
template <typename T>
T Negated(T value, T sign) {
  return static_cast<T>((value ^ static_cast<T>(-sign)) + sign);
}

// Collects bit number `bit` of each of kWordBits bytes. One multiplication brings eight of them together.
uint64_t GatherBits(const uint8_t* bytes, int bit) {
  uint64_t bits = 0;
  for (int i = 0; i < kWordBits / 8; ++i)
    bits |=
        ((kernels::LoadElement<uint64_t>(bytes, i) >> bit & 0x0101010101010101) * 0x0102040810204080 >> 56)
        << 8 * i;
  return bits;
}

template <typename T>
void PutDifferences(const kernels::Changes& changes, BitWriter& writer, Scratch& scratch) {
  const size_t count = changes.count;
  const std::byte* const differences = changes.differences.data();
  uint32_t* const large = kernels::GrowTo(scratch.large, count);
  size_t larges = 0;
  BitWriter out = writer;
  for (size_t start = 0; start < count; start += kWordBits) {
    const auto length = static_cast<int>(std::min<size_t>(count - start, kWordBits));
    // A byte for each change, so that the compiler vectorises this loop.
    uint8_t kinds[kWordBits] = {};
    for (int i = 0; i < length; ++i) {
      const T difference = kernels::LoadElement<T>(differences, start + i);
      kinds[i] = SignOf(difference) + (static_cast<T>(difference + 1) > 2 ? 2 : 0);
    }
    out.Put(GatherBits(kinds, 0), length);
    for (uint64_t bits = GatherBits(kinds, 1); bits != 0; bits &= bits - 1)
      large[larges++] = start + std::countr_zero(bits);
  }
  writer = out;
  writer.Put(larges, static_cast<int>(std::bit_width(count)));
  PutGaps({large, larges}, writer, scratch);

  const Numbers excesses = Room(larges, scratch);
  for (size_t i = 0; i < larges; ++i) {
    const T difference = kernels::LoadElement<T>(differences, large[i]);
    excesses[i] = Negated(difference, SignOf(difference)) - 2;
  }
  PutList(excesses, writer);
}

template <typename T>
bool TakeDifferences(BitReader& reader, size_t count, kernels::Changes& changes, Scratch& scratch) {
  const auto count_bits = static_cast<int>(std::bit_width(count));
  if (reader.left() < count + count_bits) return false;
  std::byte* const differences = kernels::GrowTo(changes.differences, count * sizeof(T));
  for (size_t start = 0; start < count; start += kWordBits) {
    const size_t end = std::min(count, start + kWordBits);
    uint64_t signs = reader.Take(static_cast<int>(end - start));
    for (size_t i = start; i < end; ++i, signs /= 2)
      kernels::StoreElement(static_cast<T>(1 - 2 * (signs % 2)), differences, i);
  }
  const size_t larges = reader.Take(count_bits);
  if (larges > count) return false;
  const std::span large(kernels::GrowTo(scratch.large, larges), larges);
  if (!TakeGaps(reader, count, large, scratch)) return false;
  const Numbers excesses = Room(larges, scratch);
  if (!TakeList(reader, excesses)) return false;
  for (size_t i = 0; i < larges; ++i) {
    const T sign = SignOf(kernels::LoadElement<T>(differences, large[i]));
    const T difference = Negated(static_cast<T>(excesses[i] + 2), sign);
    if (excesses[i] + 2 > uint64_t{1} << (8 * sizeof(T) - 1) || SignOf(difference) != sign) return false;
    kernels::StoreElement(difference, differences, large[i]);
  }
  return true;
}

}  // namespace

std::optional<std::string> EncodeSparse(const FrameLabel& label, int64_t elements,
                                        const kernels::Changes& changes, Encoding encoding) {
  Scratch& scratch = ThreadScratch();
  const size_t count = changes.count;
  // Three lists, the signs and a count. Pages of it that are never written cost nothing.
  absl::FixedArray<uint8_t, kStackBytes> bits(kHeaderBytes + 3 * MaxListBytes(count) + count + 16);
  BitWriter writer(bits.data() + kHeaderBytes);
  PutGaps({changes.positions.data(), count}, writer, scratch);
  if (encoding == Encoding::kSparse)
    kernels::WithElementType(changes.width,
                             [&]<typename T>(T) { PutDifferences<T>(changes, writer, scratch); });
  std::string frame(reinterpret_cast<const char*>(bits.data()), writer.end() - bits.data());
  if (encoding == Encoding::kValues) AppendValues(changes, scratch.plane, frame);
  if (std::ssize(frame) >= WholeFrameBytes(elements * changes.width)) return std::nullopt;
  SealFrame({label, encoding, changes.width, elements, changes.count}, frame);
  return frame;
}

absl::Status DecodeSparse(const FrameHeader& header, std::string_view frame, kernels::Changes& changes) {
  const auto malformed = [&](const auto&... words) { return MalformedFrame(header, absl::StrCat(words...)); };
  changes.width = header.width;
  changes.count = 0;
  if (header.encoding == Encoding::kWhole) return malformed("it is not sparse");

  Scratch& scratch = ThreadScratch();
  const size_t count = header.count;
  std::string_view rest = frame.substr(kHeaderBytes);
  BitReader reader(rest, scratch.bits);
  // Each change takes a bit at least, so a false count costs no memory.
  if (count > reader.left() ||
      !TakeGaps(reader, header.elements, {kernels::GrowTo(changes.positions, count), count}, scratch)) {
    return malformed("its gaps do not name ", count, " of ", header.elements, " elements");
  }
  const bool values = header.encoding == Encoding::kValues;
  const auto take = [&]<typename T>(T) { return TakeDifferences<T>(reader, count, changes, scratch); };
  if (!values && !kernels::WithElementType(header.width, take))
    return malformed("it does not hold ", count, " differences");
  rest.remove_prefix(reader.bytes_taken());
  const absl::Status taken =
      values ? TakeValues(rest, header.count, scratch.plane, changes) : absl::OkStatus();
  if (!taken.ok()) return malformed("a plane of its values ", taken.message());
  if (!rest.empty()) return malformed(rest.size(), " bytes follow its changes");
  changes.count = header.count;
  return absl::OkStatus();
}

}  // namespace weightsync::delta
