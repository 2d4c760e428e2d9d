#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "window.pb.h"

namespace weightsync::plan {

// Answers each rank's runs with the largest numbers that any rank gave. Fails if they are malformed.
absl::StatusOr<std::vector<pb::Maxima>> ExchangeMaxima(const std::vector<const pb::Maxima*>& given);

}  // namespace weightsync::plan
