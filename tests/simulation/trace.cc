#include "tests/simulation/trace.h"

#include <cstdio>
#include <cstdlib>

#include "tests/simulation/scheduler.h"

namespace weightsync::simulation {

void Print(const std::string& text) {
  const Thread* thread = Scheduler::current()->running();
  std::printf("%9.6f  %-14s %s\n", Seconds(Now() - Scheduler::kStart),
              thread != nullptr ? thread->process->name.c_str() : "", text.c_str());
}

void Fail(const std::string& text) {
  Print("FAILED: " + text);
  std::fflush(stdout);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace weightsync::simulation
