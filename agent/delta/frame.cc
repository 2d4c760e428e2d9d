#include "agent/delta/frame.h"

#include <bit>

#include "absl/strings/str_cat.h"
#include "agent/delta/header.h"
#include "agent/kernels/runs.h"

namespace weightsync {

std::string EncodeWhole(const FrameLabel& label, const ConstView& piece, Checksummed checksummed) {
  // Appending writes each byte once, where resizing would zero it first.
  std::string frame;
  frame.reserve(WholeFrameBytes(piece.bytes()));
  frame.resize(kHeaderBytes);
  RunCursor runs(piece, piece);
  do {
    frame.append(reinterpret_cast<const char*>(piece.data + runs.first_offset()),
                 runs.length() * piece.width);
  } while (runs.Next());
  SealFrame({label, Encoding::kWhole, piece.width, piece.elements(), piece.elements()}, frame, checksummed);
  return frame;
}

int64_t WholeFrameBytes(int64_t piece_bytes) { return kHeaderBytes + piece_bytes; }

absl::StatusOr<FrameHeader> CheckFrame(std::string_view frame, Checksummed checksummed) {
  absl::StatusOr<FrameHeader> header = ReadHeader(frame, checksummed);
  if (!header.ok()) return header;
  const auto malformed = [&](const auto&... words) {
    return MalformedFrame(*header, absl::StrCat(words...));
  };

  const auto& [label, encoding, width, elements, count] = *header;
  if (width > 8 || !std::has_single_bit(static_cast<unsigned>(width))) {
    return malformed("its elements are ", width, " bytes wide, not 1, 2, 4 or 8");
  }
  const int64_t piece_bytes = elements * width;
  if (piece_bytes == 0 || piece_bytes > kMaxPieceBytes) {
    return malformed("its piece has ", piece_bytes, " bytes, not 1 to ", kMaxPieceBytes);
  }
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

std::string_view WholePayload(std::string_view frame) { return frame.substr(kHeaderBytes); }

}  // namespace weightsync
