#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace weightsync {

// A plane is a string of bytes of one kind, entropy-coded by itself.
using Plane = std::span<const uint8_t>;

// Appends the plane's sizes and its bytes, compressed if that makes them fewer.
void AppendPlane(Plane plane, std::string& out);

// Takes one plane of at most `max_bytes` off the front of `in`, which may hold any bytes. The result
// points into `in` or `scratch`. An error's message is a phrase that follows the plane's name.
absl::StatusOr<Plane> TakePlane(std::string_view& in, size_t max_bytes, std::vector<uint8_t>& scratch);

}  // namespace weightsync
