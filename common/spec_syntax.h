#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"

// The forms of the spec's strings. Each takes exactly what its pattern in crds/ does.
namespace weightsync {

// "0", or numbers with the units h, m, s and ms, such as "1m30s" or "1.5h".
std::optional<absl::Duration> ParseSpecDuration(const std::string& text);

bool IsLabelKey(const std::string& text);
bool IsLabelValue(const std::string& text);

}  // namespace weightsync
