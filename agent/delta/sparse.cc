// The sparse encoding: a plane of gaps, a plane of small differences and a plane of large ones.

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "agent/delta/frame.h"
#include "agent/delta/header.h"
#include "agent/delta/plane.h"
#include "agent/delta/values.h"
#include "agent/kernels/elements.h"

namespace weightsync {
namespace {

// Among gaps: skip this many elements and read on. Among small differences: take the next large one.
constexpr uint8_t kEscape = 255;

struct Scratch {
  std::vector<uint8_t> gaps;
  std::vector<uint8_t> small;
  std::vector<uint8_t> large;
  std::string frame;
};

Scratch& ThreadScratch() {
  thread_local Scratch scratch;
  return scratch;
}

size_t MaxGapBytes(int64_t elements, int64_t count) { return count + (elements - count) / kEscape; }

// Maps 0, -1, 1, -2, ... to 0, 1, 2, 3, ...
template <typename T>
T Zigzag(T difference) {
  return static_cast<T>(difference << 1) ^ static_cast<T>(-(difference >> (8 * sizeof(T) - 1)));
}

template <typename T>
T Unzigzag(T code) {
  return static_cast<T>(code >> 1) ^ static_cast<T>(-(code & 1));
}

// Calls `visit` with the index of each escape. They are rare, so the loops over all differences leave
// them to this second pass and stay free of branches.
template <typename Visit>
void ForEachEscape(Plane small, Visit visit) {
  for (size_t i = 0; i < small.size(); ++i) {
    const auto* escape = static_cast<const uint8_t*>(std::memchr(&small[i], kEscape, small.size() - i));
    if (escape == nullptr) return;
    i = escape - small.data();
    visit(i);
  }
}

Plane EncodeGaps(int64_t elements, const Changes& changes, std::vector<uint8_t>& scratch) {
  uint8_t* const gaps = GrowTo(scratch, MaxGapBytes(elements, changes.count));
  uint8_t* out = gaps;
  uint32_t next = 0;
  for (const uint32_t position : std::span(changes.positions.data(), changes.count)) {
    uint32_t gap = position - next;
    for (; gap >= kEscape; gap -= kEscape) *out++ = kEscape;
    *out++ = gap;
    next = position + 1;
  }
  return {gaps, out};
}

// Whether the gaps name exactly `header.count` positions inside the piece.
bool DecodeGaps(const FrameHeader& header, Plane gaps, Changes& changes) {
  uint32_t* const positions = GrowTo(changes.positions, gaps.size());
  int64_t count = 0;
  int64_t next = 0;
  for (const uint8_t gap : gaps) {
    // An escape writes a position too, and the next byte overwrites it.
    const int is_change = gap != kEscape;
    positions[count] = next + gap;
    count += is_change;
    next += gap + is_change;
  }
  return count == header.count && next <= header.elements;
}

template <typename T>
void AppendDifferences(const Changes& changes, Scratch& scratch) {
  const size_t count = changes.count;
  const std::byte* const differences = changes.differences.data();
  uint8_t* const small = GrowTo(scratch.small, count);
  for (size_t i = 0; i < count; ++i) small[i] = std::min<T>(Zigzag(LoadElement<T>(differences, i)), kEscape);

  uint8_t* const large = GrowTo(scratch.large, count * sizeof(T));
  size_t escapes = 0;
  ForEachEscape({small, count},
                [&](size_t i) { StoreElement(Zigzag(LoadElement<T>(differences, i)), large, escapes++); });
  AppendPlane({small, count}, scratch.frame);
  AppendPlane({large, escapes * sizeof(T)}, scratch.frame);
}

// Whether there is exactly one large difference for each escape.
template <typename T>
bool DecodeDifferences(Plane small, Plane large, Changes& changes) {
  std::byte* const differences = GrowTo(changes.differences, small.size() * sizeof(T));
  for (size_t i = 0; i < small.size(); ++i) StoreElement(Unzigzag<T>(small[i]), differences, i);

  size_t escapes = 0;
  ForEachEscape(small, [&](size_t i) {
    if (escapes < large.size() / sizeof(T)) {
      StoreElement(Unzigzag(LoadElement<T>(large.data(), escapes)), differences, i);
    }
    ++escapes;
  });
  return escapes * sizeof(T) == large.size();
}

}  // namespace

std::optional<std::string> EncodeSparse(const FrameLabel& label, int64_t elements, const Changes& changes,
                                        Encoding encoding) {
  // Built in scratch and copied, so that a frame held in a store has no spare capacity.
  Scratch& scratch = ThreadScratch();
  scratch.frame.resize(kHeaderBytes);
  AppendPlane(EncodeGaps(elements, changes, scratch.gaps), scratch.frame);
  if (encoding == Encoding::kValues) {
    AppendValues(changes, scratch.small, scratch.frame);
  } else {
    WithElementType(changes.width, [&]<typename T>(T) { AppendDifferences<T>(changes, scratch); });
  }
  if (std::ssize(scratch.frame) >= WholeFrameBytes(elements * changes.width)) return std::nullopt;
  SealFrame({label, encoding, changes.width, elements, changes.count}, scratch.frame);
  return scratch.frame;
}

absl::Status DecodeSparse(const FrameHeader& header, std::string_view frame, Changes& changes) {
  const auto malformed = [&](const auto&... words) { return MalformedFrame(header, absl::StrCat(words...)); };
  changes.width = header.width;
  changes.count = 0;
  if (header.encoding == Encoding::kWhole) return malformed("it is not sparse");

  Scratch& scratch = ThreadScratch();
  std::string_view rest = frame.substr(kHeaderBytes);
  const auto gaps = TakePlane(rest, MaxGapBytes(header.elements, header.count), scratch.gaps);
  if (!gaps.ok()) return malformed("its plane of gaps ", gaps.status().message());
  const bool values = header.encoding == Encoding::kValues;
  if (const absl::Status taken =
          values ? TakeValues(rest, header.count, scratch.small, changes) : absl::OkStatus();
      !taken.ok())
    return malformed("a plane of its values ", taken.message());
  const auto small = values ? Plane() : TakePlane(rest, header.count, scratch.small);
  if (!small.ok()) return malformed("its plane of small differences ", small.status().message());
  const auto large = values ? Plane() : TakePlane(rest, header.count * header.width, scratch.large);
  if (!large.ok()) return malformed("its plane of large differences ", large.status().message());
  if (!rest.empty()) return malformed(rest.size(), " bytes follow its last plane");

  if (!DecodeGaps(header, *gaps, changes)) {
    return malformed("its gaps do not name ", header.count, " of ", header.elements, " elements");
  }
  const auto decode = [&]<typename T>(T) { return DecodeDifferences<T>(*small, *large, changes); };
  if (!values && (std::ssize(*small) != header.count || !WithElementType(header.width, decode))) {
    return malformed("it does not hold ", header.count, " differences");
  }
  changes.count = header.count;
  return absl::OkStatus();
}

}  // namespace weightsync
