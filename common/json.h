#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "absl/status/statusor.h"

namespace weightsync {

// Parses what a user wrote, with limits on its size and nesting, and refuses a key that an object
// repeats. The SpecError begins with `what`.
absl::StatusOr<nlohmann::json> ParseJson(const std::string& text, const std::string& what, size_t max_bytes);

}  // namespace weightsync
