// The self-test runs in a process of its own, so that a driver that crashes or hangs does not take the agent.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "common/clock.h"

namespace weightsync {

inline constexpr std::chrono::seconds kLongestTrial(60);

// The result of each of kGpuChecks.
using Trial = std::map<std::string, absl::Status>;

// Runs this program's `self-test` command, for at most `limit`.
Trial TryGpu(const std::string& uuid, Duration limit);

// That command. It prints a line of JSON for each check, and ends the process.
[[noreturn]] void PrintTrial(const std::string& uuid);

}  // namespace weightsync
