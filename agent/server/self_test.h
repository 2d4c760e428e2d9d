// What an agent tries on a GPU before it trusts it with weights. The self-test runs in a process of its own,
// so that a driver that crashes or hangs does not take the agent with it.
#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "common/clock.h"

namespace weightsync::server {

// In the order in which they run. A GPU that fails either of the first two is not used at all.
inline constexpr const char* kGpuChecks[] = {"context", "kernels", "pinning", "windows", "nccl"};
inline constexpr std::chrono::seconds kSelfTestTimeout(60);

struct SelfTestResults {
  absl::Status& operator[](const std::string& check) { return checks[check]; }

  // The result of each of kGpuChecks.
  std::map<std::string, absl::Status> checks;
  // As in GpuSupport.
  std::string nccl_network;
  absl::Status nccl_speed;
};

// Runs this program's `self-test` command, for at most `limit`.
SelfTestResults RunSelfTest(const std::string& uuid, Duration limit);

// The `self-test` command. It prints a line of JSON for each check, and ends the process.
[[noreturn]] void SelfTestMain(const std::string& uuid);

}  // namespace weightsync::server
