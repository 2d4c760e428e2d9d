#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace weightsync {

// Refuses a serialized pb::ToAgent that has too much of anything, without parsing it. Two bytes on the wire
// can take over a hundred once parsed.
absl::Status CheckMessageLimits(std::string_view message);

absl::Status MalformedMessage();

}  // namespace weightsync
