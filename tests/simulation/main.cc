// Runs seeded schedules of faults against the agent's own code. See `simulate --help`.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "common/log.h"
#include "tests/simulation/schedule.h"
#include "tests/simulation/trace.h"

ABSL_FLAG(uint64_t, seed, 1, "The first seed.");
ABSL_FLAG(uint64_t, schedules, 1000, "How many seeds to run, counting up.");
ABSL_FLAG(uint64_t, replay, 0, "Run only this seed, with its trace.");
ABSL_FLAG(bool, trace, false, "Print every fault, call and message to or from a coordinator.");
ABSL_FLAG(uint64_t, failures, 1, "Stop after this many seeds have failed.");
ABSL_FLAG(uint64_t, coverage, 0, "List the states that were reached, and require each of so many schedules.");

namespace weightsync::simulation {
namespace {

// In real time. Only a loop that never waits takes so long.
constexpr unsigned kSecondsPerSchedule = 60;

// The schedules run in a child process, so that even a crash is reported with its seed. Parent and child
// share this memory.
struct Progress {
  uint64_t seed;
  std::array<uint64_t, kReachedCount> reached;
};

// Returns the status of the child, which stops at the seed that fails.
int RunUntilFailure(Progress& progress, uint64_t end) {
  std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    for (; progress.seed < end; ++progress.seed) {
      alarm(kSecondsPerSchedule);
      if (tracing) std::printf("Seed %" PRIu64 "\n", progress.seed);
      const Coverage coverage = RunSchedule(progress.seed);
      for (int state = 0; state < kReachedCount; ++state) progress.reached[state] += coverage[state] ? 1 : 0;
    }
    std::exit(EXIT_SUCCESS);  // NOLINT(concurrency-mt-unsafe): there is one thread.
  }
  int status = -1;
  if (child > 0) waitpid(child, &status, 0);
  return status;
}

bool ListCoverage(const Progress& progress, uint64_t least) {
  std::printf("Schedules in which\n");
  for (int state = 0; state < kReachedCount; ++state) {
    std::printf("%8" PRIu64 "  %s%s\n", progress.reached[state], kReachedNames[state],
                progress.reached[state] < least ? ": TOO FEW" : "");
  }
  return std::ranges::min(progress.reached) >= least;
}

bool Simulate() {
  const uint64_t replay = absl::GetFlag(FLAGS_replay);
  const uint64_t first = replay != 0 ? replay : absl::GetFlag(FLAGS_seed);
  const uint64_t end = first + (replay != 0 ? 1 : absl::GetFlag(FLAGS_schedules));
  tracing = replay != 0 || absl::GetFlag(FLAGS_trace);
  // A crash must not take the end of the trace with it.
  if (replay != 0) std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);

  void* shared = mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return false;
  Progress& progress = *new (shared) Progress{first};
  uint64_t failures = 0;
  while (progress.seed < end && failures < absl::GetFlag(FLAGS_failures)) {
    const int status = RunUntilFailure(progress, end);
    if (status == 0) break;
    ++failures;
    if (WIFSIGNALED(status)) std::printf("FAILED: signal %d.\n", WTERMSIG(status));
    if (progress.seed == end) break;  // A sanitizer found a leak at the end.
    std::printf("Seed %" PRIu64 " failed. Replay it with: make simulate ARGS=--replay=%" PRIu64 "\n",
                progress.seed, progress.seed);
    ++progress.seed;
  }
  std::printf("%" PRIu64 " of %" PRIu64 " schedules failed.\n", failures, progress.seed - first);
  const uint64_t least = absl::GetFlag(FLAGS_coverage);
  return failures == 0 && (least == 0 || ListCoverage(progress, least));
}

}  // namespace
}  // namespace weightsync::simulation

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage("Runs seeded schedules of faults against the agent's own code.");
  absl::SetFlagsUsageConfig(
      {.contains_help_flags = [](absl::string_view file) { return absl::StrContains(file, "simulation/"); }});
  absl::ParseCommandLine(argc, argv);
  weightsync::StartLogging("simulate", {.level = "off"});
  return weightsync::simulation::Simulate() ? EXIT_SUCCESS : EXIT_FAILURE;
}
