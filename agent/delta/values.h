#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "agent/kernels/kernels.h"

namespace weightsync::delta {

// Appends the new values of a kValues frame, which follow its positions.
void AppendValues(const kernels::Changes& changes, std::vector<uint8_t>& scratch, std::string& frame);

// Takes the values off the front of `in`, which may hold any bytes. `changes.width` must be set. An error's
// message completes the phrase "a plane of its values".
absl::Status TakeValues(std::string_view& in, int64_t count, std::vector<uint8_t>& scratch,
                        kernels::Changes& changes);

}  // namespace weightsync::delta
