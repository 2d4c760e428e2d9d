#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "agent/kernels/kernels.h"
#include "agent/tensor/view.h"

namespace weightsync::delta {

// A frame carries one piece from one fingerprint to another. docs/formats.md gives its bytes.

enum class Encoding : uint8_t {
  kWhole = 0,   // Every element. It needs no earlier version.
  kSparse = 1,  // Gap-coded positions, with differences from the earlier version.
  kValues = 2,  // The same positions, with their new values.
};

// How the changes of a frame that is not whole are applied.
inline kernels::Direction DirectionOf(Encoding encoding) {
  return encoding == Encoding::kValues ? kernels::Direction::kSet : kernels::Direction::kForward;
}

struct FrameLabel {
  uint64_t piece = 0;
  uint64_t from = 0;  // The fingerprint that the changes apply to. Unused in a whole frame.
  uint64_t result = 0;
};

struct FrameHeader {
  FrameLabel label;
  Encoding encoding = Encoding::kWhole;
  int width = 0;
  int64_t elements = 0;  // In the piece.
  int64_t count = 0;     // Carried by the frame.
};

// Rises with every change to a frame's bytes or to the fingerprint.
inline constexpr uint16_t kFormatVersion = 2;
inline constexpr int64_t kHeaderBytes = 48;
inline constexpr int64_t kMaxPieceBytes = int64_t{64} << 20;

// Only a frame that stays in this process may do without its checksum.
enum class Checksummed { kYes, kNo };

std::string EncodeWhole(const FrameLabel& label, const ConstView& piece,
                        Checksummed checksummed = Checksummed::kYes);

// Nothing if the whole frame would be no larger. `elements` is the size of the piece. No difference is zero.
std::optional<std::string> EncodeSparse(const FrameLabel& label, int64_t elements,
                                        const kernels::Changes& changes,
                                        Encoding encoding = Encoding::kSparse);

// The size of the whole frame of a piece of `piece_bytes`.
constexpr int64_t WholeFrameBytes(int64_t piece_bytes) { return kHeaderBytes + piece_bytes; }

// Checks the format version, the checksum over header and payload, and that the header's sizes agree
// with each other and with the frame's length. Any bytes are safe to pass. Fails with kDataLoss.
absl::StatusOr<FrameHeader> CheckFrame(std::string_view frame, Checksummed checksummed = Checksummed::kYes);

// The elements of a whole frame that passed CheckFrame, in row-major order.
inline std::string_view WholePayload(std::string_view frame) { return frame.substr(kHeaderBytes); }

// Decodes a frame that passed CheckFrame and is not whole. On success `changes` has `header.count` strictly
// rising positions below `header.elements`, whatever the payload was. Fails with kDataLoss.
absl::Status DecodeSparse(const FrameHeader& header, std::string_view frame, kernels::Changes& changes);

// Writes the header, checksum included, over the first kHeaderBytes of `frame`. The payload follows them.
void SealFrame(const FrameHeader& header, std::span<char> frame, Checksummed checksummed = Checksummed::kYes);

// Checks the magic, the format version and the checksum, and not what the fields say.
absl::StatusOr<FrameHeader> ReadHeader(std::string_view frame, Checksummed checksummed);

// kDataLoss, for a frame whose checksum holds and whose contents do not.
absl::Status MalformedFrame(const FrameHeader& header, std::string_view problem);

}  // namespace weightsync::delta
