#include "agent/delta/header.h"

#include <xxhash.h>
#ifdef WEIGHTSYNC_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>  // Redirects the XXH3 functions to their dispatching twins.
#endif

#include <cstddef>

#include "absl/strings/str_cat.h"
#include "agent/kernels/elements.h"

namespace weightsync {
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
  return XXH3_64bits_withSeed(rest.data(), rest.size(), LoadElement<uint64_t>(frame.data()));
}

absl::Status Truncated(std::string_view frame) {
  return absl::DataLossError(absl::StrCat("A frame is cut short: it has ", frame.size(),
                                          " bytes, and its header alone takes ", kHeaderBytes, "."));
}

}  // namespace

void SealFrame(const FrameHeader& header, std::string& frame, Checksummed checksummed) {
  StoreElement(WireHeader{.magic = kMagic,
                          .version = kFormatVersion,
                          .encoding = static_cast<uint8_t>(header.encoding),
                          .width = static_cast<uint8_t>(header.width),
                          .checksum = 0,
                          .piece = header.label.piece,
                          .base = header.label.base,
                          .result = header.label.result,
                          .elements = static_cast<uint32_t>(header.elements),
                          .count = static_cast<uint32_t>(header.count)},
               frame.data());
  if (checksummed == Checksummed::kYes)
    StoreElement(Checksum(frame), frame.data() + offsetof(WireHeader, checksum));
}

absl::StatusOr<FrameHeader> ReadHeader(std::string_view frame, Checksummed checksummed) {
  // Magic and version come first, because another version may have a shorter header or another checksum.
  if (frame.size() < offsetof(WireHeader, encoding)) return Truncated(frame);
  if (LoadElement<uint32_t>(frame.data()) != kMagic) {
    return absl::DataLossError("These bytes are not a frame: they do not start with \"WSYN\".");
  }
  const auto version = LoadElement<uint16_t>(frame.data() + offsetof(WireHeader, version));
  if (version != kFormatVersion) {
    return absl::DataLossError(absl::StrCat("A frame has format version ", version,
                                            ", and this agent reads version ", kFormatVersion,
                                            ". Run the same WeightSync release on every node."));
  }
  if (frame.size() < kHeaderBytes) return Truncated(frame);
  const auto wire = LoadElement<WireHeader>(frame.data());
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

}  // namespace weightsync
