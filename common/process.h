#pragma once

#include <functional>

#include "absl/status/status.h"

namespace weightsync {

// The exit code for input that no retry can mend. Other failures exit with 1.
inline constexpr int kExitBadInput = 2;

// Prints a failure, and gives the exit code.
int ExitCode(const absl::Status& status);

// Sets a server's process up. Call it before any thread starts.
void PrepareServer();

// Returns at SIGTERM or SIGINT, or once `parent`, if it is not 0, is the parent no longer. Meanwhile it hands
// freed heap back to the operating system, and runs `chore` ten times a second.
void AwaitEnd(int parent, const std::function<void()>& chore = nullptr);

}  // namespace weightsync
