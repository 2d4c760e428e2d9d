#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "agent/kernels/kernels.h"

namespace weightsync {

// The part of a frame of values that follows its gaps.
void AppendValues(const Changes& changes, std::vector<uint8_t>& scratch, std::string& frame);

// Takes that part off the front of `in`, which may hold any bytes. `changes` has its width. An error's
// message is a phrase that follows a plane's name.
absl::Status TakeValues(std::string_view& in, int64_t count, std::vector<uint8_t>& scratch, Changes& changes);

}  // namespace weightsync
