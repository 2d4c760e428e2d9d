#pragma once

#include <string>
#include <utility>
#include <vector>

namespace weightsync {

enum class Level { kInfo, kWarning, kError };
using LogFields = std::vector<std::pair<const char*, std::string>>;

struct LogOptions {
  std::string level = "info";   // Or "warning", "error" or "off".
  std::string format = "json";  // Or "text".
};

// Sends this program's and gRPC's messages to standard error, one on each line.
void StartLogging(const std::string& program, const LogOptions& options);

// `message` is the same for every event of its kind. What varies goes in `fields`, which may hold any bytes.
void Log(Level level, const char* message, const LogFields& fields = {});
// For what a peer can cause at any rate: the same event is logged at most once a minute.
void LogSparingly(Level level, const char* message, const LogFields& fields);

}  // namespace weightsync
