#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "agent/delta/frame.h"

namespace weightsync {

// Rises with every change to a frame's bytes or to the fingerprint.
inline constexpr uint16_t kFormatVersion = 2;
inline constexpr int64_t kHeaderBytes = 48;

// Writes the header, checksum included, over the first kHeaderBytes of `frame`. The payload follows them.
void SealFrame(const FrameHeader& header, std::string& frame, Checksummed checksummed = Checksummed::kYes);

// Checks the magic, the format version and the checksum, and not what the fields say.
absl::StatusOr<FrameHeader> ReadHeader(std::string_view frame, Checksummed checksummed);

// kDataLoss, for a frame whose checksum holds and whose contents do not.
absl::Status MalformedFrame(const FrameHeader& header, std::string_view problem);

}  // namespace weightsync
