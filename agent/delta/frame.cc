#include "agent/delta/frame.h"

#include <xxhash.h>

#include <bit>
#include <cstddef>

#include "absl/strings/str_cat.h"
#include "agent/delta/xxh3_avx2.h"
#include "agent/kernels/elements.h"
#include "agent/kernels/runs.h"

namespace weightsync::delta {
namespace {

constexpr uint32_t kMagic = 0x4e595357;  // "WSYN"

struct WireHeader {
  uint32_t magic;
  uint16_t version;
  uint8_t encoding;
  uint8_t width;
  uint64_t checksum;
  uint64_t piece;
  uint64_t base;
  uint64_t result;
  uint32_t elements;
  uint32_t count;
};
static_assert(sizeof(WireHeader) == kHeaderBytes);

// The eight bytes before the checksum are the seed, so that one call covers all but the checksum itself.
uint64_t Checksum(std::string_view frame) {
  const std::string_view rest = frame.substr(offsetof(WireHeader, piece));
  const auto seed = kernels::LoadElement<uint64_t>(frame.data());
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return Xxh3WithAvx2(rest.data(), rest.size(), seed);
#endif
  return XXH3_64bits_withSeed(rest.data(), rest.size(), seed);
}

absl::Status Truncated(std::string_view frame) {
  return absl::DataLossError(absl::StrCat("A frame is cut short: it has ", frame.size(),
                                          " bytes, and its header alone takes ", kHeaderBytes, "."));
}

}  // namespace

void SealFrame(const FrameHeader& header, std::span<char> frame, Checksummed checksummed) {
  kernels::StoreElement(WireHeader{.magic = kMagic,
                                   .version = kFormatVersion,
                                   .encoding = static_cast<uint8_t>(header.encoding),
                                   .width = static_cast<uint8_t>(header.width),
                                   .checksum = 0,
                                   .piece = header.label.piece,
                                   .base = header.label.from,
                                   .result = header.label.result,
                                   .elements = static_cast<uint32_t>(header.elements),
                                   .count = static_cast<uint32_t>(header.count)},
                        frame.data());
  if (checksummed == Checksummed::kYes)
    kernels::StoreElement(Checksum({frame.data(), frame.size()}),
                          frame.data() + offsetof(WireHeader, checksum));
}

absl::StatusOr<FrameHeader> ReadHeader(std::string_view frame, Checksummed checksummed) {
  // Magic and version come first, because another version may have a shorter header or another checksum.
  if (frame.size() < offsetof(WireHeader, encoding)) return Truncated(frame);
  if (kernels::LoadElement<uint32_t>(frame.data()) != kMagic)
    return absl::DataLossError("These bytes are not a frame: they do not start with \"WSYN\".");
  const auto version = kernels::LoadElement<uint16_t>(frame.data() + offsetof(WireHeader, version));
  if (version != kFormatVersion) {
    return absl::DataLossError(absl::StrCat("A frame has format version ", version,
                                            ", and this agent reads version ", kFormatVersion,
                                            ". Run the same WeightSync release on every node."));
  }
  if (frame.size() < kHeaderBytes) return Truncated(frame);
  const auto wire = kernels::LoadElement<WireHeader>(frame.data());
  if (checksummed == Checksummed::kYes && wire.checksum != Checksum(frame)) {
    return absl::DataLossError(
        absl::StrCat("A frame of ", frame.size(), " bytes fails its checksum: it was damaged or cut short."));
  }
  return FrameHeader{.label = {wire.piece, wire.base, wire.result},
                     .encoding = static_cast<Encoding>(wire.encoding),
                     .width = wire.width,
                     .elements = wire.elements,
                     .count = wire.count};
}

absl::Status MalformedFrame(const FrameHeader& header, std::string_view problem) {
  return absl::DataLossError(
      absl::StrCat("The frame of piece ", header.label.piece, " is malformed: ", std::string(problem), "."));
}

std::string EncodeWhole(const FrameLabel& label, const ConstView& piece, Checksummed checksummed) {
  // Appending writes each byte once, where resizing would zero it first.
  std::string frame;
  frame.reserve(WholeFrameBytes(piece.bytes()));
  frame.resize(kHeaderBytes);
  kernels::RunCursor runs(piece, piece);
  do {
    frame.append(reinterpret_cast<const char*>(piece.data + runs.first_offset()),
                 runs.length() * piece.width);
  } while (runs.Next());
  SealFrame({label, Encoding::kWhole, piece.width, piece.elements(), piece.elements()}, frame, checksummed);
  return frame;
}

absl::StatusOr<FrameHeader> CheckFrame(std::string_view frame, Checksummed checksummed) {
  absl::StatusOr<FrameHeader> header = ReadHeader(frame, checksummed);
  if (!header.ok()) return header;
  const auto malformed = [&](const auto&... words) {
    return MalformedFrame(*header, absl::StrCat(words...));
  };

  const auto& [label, encoding, width, elements, count] = *header;
  if (width > 8 || !std::has_single_bit(static_cast<unsigned>(width)))
    return malformed("its elements are ", width, " bytes wide, not 1, 2, 4 or 8");
  const int64_t piece_bytes = elements * width;
  if (piece_bytes == 0 || piece_bytes > kMaxPieceBytes)
    return malformed("its piece has ", piece_bytes, " bytes, not 1 to ", kMaxPieceBytes);
  const int64_t payload_bytes = std::ssize(frame) - kHeaderBytes;
  switch (encoding) {
    case Encoding::kWhole:
      if (count == elements && payload_bytes == piece_bytes) return header;
      break;
    case Encoding::kSparse:
    case Encoding::kValues:
      if (count <= elements && payload_bytes < piece_bytes) return header;
      break;
    default:
      return malformed("its encoding, ", static_cast<int>(encoding), ", is unknown");
  }
  return malformed("it carries ", count, " elements in ", payload_bytes, " bytes, for a piece of ", elements,
                   " elements in ", piece_bytes, " bytes");
}

}  // namespace weightsync::delta
