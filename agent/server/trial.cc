#include "agent/server/trial.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "absl/strings/str_split.h"
#include "agent/server/self_test.h"
#include "common/descriptor.h"
#include "common/status.h"
#include "nlohmann/json.hpp"

namespace weightsync {
namespace {

absl::StatusOr<pid_t> SpawnTrial(std::string uuid, const Descriptor& output) {
  // Where the loader was run by hand, /proc/self/exe is the loader.
  std::string program = getauxval(AT_BASE) != 0 ? "/proc/self/exe" : program_invocation_name;
  std::string command = "self-test";
  char* const arguments[] = {program_invocation_name, command.data(), uuid.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, program.c_str(), &actions, nullptr, arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return Unavailable("the self-test did not start: ", ErrnoText(error), ".");
  return child;
}

// False if the deadline comes before the end.
bool ReadToEnd(const Descriptor& input, Time deadline, std::string& text) {
  while (true) {
    const int64_t left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) return false;
    pollfd readable{input.get(), POLLIN, 0};
    if (poll(&readable, 1, static_cast<int>(left)) <= 0) continue;
    char buffer[4096];
    const ssize_t count = read(input.get(), buffer, sizeof buffer);
    if (count == 0) return true;
    if (count > 0) text.append(buffer, count);
  }
}

// Adds the checks that ended. Returns why the others did not.
absl::Status Conduct(const std::string& uuid, Duration limit, Trial& trial) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return Unavailable("the self-test did not start: ", ErrnoText(errno), ".");
  const Descriptor input(ends[0]);
  const absl::StatusOr<pid_t> child = SpawnTrial(uuid, Descriptor(ends[1]));
  if (!child.ok()) return child.status();
  std::string text;
  const bool ended = ReadToEnd(input, Clock::now() + limit, text);
  if (!ended) kill(*child, SIGKILL);
  // A process that is stuck in the driver outlives SIGKILL.
  std::thread([child = *child] { waitpid(child, nullptr, 0); }).detach();
  // NCCL_DEBUG writes to the same output.
  for (const auto& line : std::vector<std::string>(absl::StrSplit(text, '\n'))) {
    const auto result = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!result.is_object() || !result.contains("check")) continue;
    const std::string failure = result.value("failure", "");
    trial[result.value("check", "")] = failure.empty() ? absl::OkStatus() : Unavailable(failure);
  }
  return ended ? Unavailable("the self-test's process died.")
               : Timeout("the self-test did not end within ", ToString(limit), ".");
}

}  // namespace

Trial TryGpu(const std::string& uuid, Duration limit) {
  Trial trial;
  const absl::Status cut_short = Conduct(uuid, limit, trial);
  for (const char* check : kGpuChecks) trial.try_emplace(check, cut_short);
  return trial;
}

void PrintTrial(const std::string& uuid) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const char* const* check = kGpuChecks;
  RunGpuChecks(uuid, [&](const absl::Status& status) {
    const nlohmann::json result = {{"check", *check++}, {"failure", std::string(status.message())}};
    std::cout << "\n" + result.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n"
              << std::flush;
    // The driver frees everything with the process, and sooner than we would.
    if (check == std::end(kGpuChecks)) _exit(0);
  });
  _exit(1);
}

}  // namespace weightsync
