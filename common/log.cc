#include "common/log.h"

#include <grpc/support/log.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "common/clock.h"

namespace weightsync {
namespace {

constexpr std::chrono::minutes kRepeatAfter(1);
// For each level, so that a flood of routine failures hides no error.
constexpr size_t kMostEventsAMinute = 100;
constexpr std::array kSpdlogLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::err};

std::atomic<bool> log_as_json = false;

struct Logged {
  std::mutex mutex;
  std::map<Level, std::map<std::string, Time>> times;
};

std::string JsonString(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// The end of a line. The pattern has the rest.
std::string Render(const char* message, const LogFields& fields) {
  const bool json = log_as_json;
  std::string line = json ? JsonString(message) : message;
  for (const auto& [name, value] : fields)
    absl::StrAppend(&line, json ? ",\"" : " ", name, json ? "\":" : "=", JsonString(value));
  return line;
}

}  // namespace

void StartLogging(const std::string& program, const LogOptions& options) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt(program));
  spdlog::set_level(spdlog::level::from_str(options.level));
  log_as_json = options.format == "json";
  spdlog::set_pattern(log_as_json ? R"({"time":"%Y-%m-%dT%T.%eZ","level":"%l","program":"%n","message":%v})"
                                  : "%Y-%m-%dT%T.%eZ %n %l: %v",
                      spdlog::pattern_time_type::utc);
  // Only gRPC's log has the reason for a failed TLS handshake.
  gpr_set_log_function([](gpr_log_func_args* entry) {
    LogSparingly(Level::kWarning, "gRPC reports a problem", {{"cause", entry->message}});
  });
}

void Log(Level level, const char* message, const LogFields& fields) {
  spdlog::log(kSpdlogLevels[static_cast<size_t>(level)], "{}", Render(message, fields));
}

void LogSparingly(Level level, const char* message, const LogFields& fields) {
  static Logged& logged = *new Logged;
  const Time now = Clock::now();
  const std::scoped_lock lock(logged.mutex);
  std::map<std::string, Time>& times = logged.times[level];
  std::erase_if(times, [&](const auto& entry) { return now - entry.second > kRepeatAfter; });
  if (times.size() < kMostEventsAMinute && times.emplace(Render(message, fields), now).second)
    Log(level, message, fields);
}

}  // namespace weightsync
