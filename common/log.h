#pragma once

#include <string>

namespace weightsync {

// Sends spdlog's and gRPC's messages to standard error. `level` is "info", "warning" or "error".
void StartLogging(const std::string& program, const std::string& level);

// For what a peer can cause at any rate: the same text is logged at most once a minute.
void WarnSparingly(const std::string& text);

}  // namespace weightsync
