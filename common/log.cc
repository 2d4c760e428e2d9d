#include "common/log.h"

#include <grpc/support/log.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <map>
#include <mutex>

#include "common/clock.h"

namespace weightsync {
namespace {

constexpr std::chrono::minutes kRepeatAfter(1);
constexpr size_t kMostWarningsAMinute = 100;

struct Warned {
  std::mutex mutex;
  std::map<std::string, Time> times;
};

}  // namespace

void StartLogging(const std::string& program, const std::string& level) {
  spdlog::set_default_logger(spdlog::stderr_logger_mt(program));
  spdlog::set_level(spdlog::level::from_str(level));
  // Only gRPC's log has the reason for a failed TLS handshake.
  gpr_set_log_function(
      [](gpr_log_func_args* entry) { WarnSparingly(std::string("gRPC: ") + entry->message); });
}

void WarnSparingly(const std::string& text) {
  static Warned& warned = *new Warned;
  const Time now = Clock::now();
  const std::scoped_lock lock(warned.mutex);
  std::erase_if(warned.times, [&](const auto& entry) { return now - entry.second > kRepeatAfter; });
  if (warned.times.size() < kMostWarningsAMinute && warned.times.emplace(text, now).second)
    spdlog::warn("{}", text);
}

}  // namespace weightsync
