#include "tests/doubles/control.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "tests/doubles/cuda_double.h"

namespace cuda_double {
namespace {

constinit std::mutex counters_mutex;
int64_t counters[std::size(kCounterNames)];

size_t CounterIndex(std::string_view counter) {
  return std::find(std::begin(kCounterNames), std::end(kCounterNames), counter) - std::begin(kCounterNames);
}

int OpenStats() {
  const char* folder = std::getenv("CUDA_DOUBLE_STATS");  // NOLINT(concurrency-mt-unsafe)
  if (folder == nullptr) return -1;
  const std::string path = std::string(folder) + "/" + std::to_string(getpid());
  return open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
}

// Every line keeps its length, so that a reader never finds the file cut short.
void WriteStats() {
  static const int file = OpenStats();
  if (file < 0) return;
  std::string text;
  for (size_t i = 0; i < std::size(counters); ++i) {
    const std::string value = std::to_string(counters[i]);
    text.append(kCounterNames[i]).append(21 - value.size(), ' ').append(value).append("\n");
  }
  if (pwrite(file, text.data(), text.size(), 0) < 0) std::perror("cuda double: CUDA_DOUBLE_STATS");
}

}  // namespace

// The file is read each time, as its time stamp is too coarse to show every change.
std::string FaultOf(std::string_view subject) {
  static const char* const path = std::getenv("CUDA_DOUBLE_FAULTS");  // NOLINT(concurrency-mt-unsafe)
  const int file = path == nullptr ? -1 : open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return "";
  char buffer[4096];
  const ssize_t size = read(file, buffer, sizeof(buffer));
  close(file);
  for (std::string_view rest(buffer, std::max<ssize_t>(size, 0)); !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.starts_with(subject) && line.substr(subject.size()).starts_with(' '))
      return std::string(line.substr(subject.size() + 1));
  }
  return "";
}

void Linger(std::string_view subject, std::string_view fault, const std::function<bool()>& ended) {
  // It must be gone twice, as a file that is being rewritten is empty for a moment.
  for (int gone = 0; gone < 2 && !(ended && ended());) {
    usleep(5000);
    gone = FaultOf(subject) == fault ? 0 : gone + 1;
  }
}

void Count(std::string_view counter, int64_t change) {
  const size_t index = CounterIndex(counter);
  if (index == std::size(counters)) std::abort();
  const std::lock_guard lock(counters_mutex);
  counters[index] += change;
  WriteStats();
}

void Report(const char* library, std::string_view call, const Refusal& refusal) {
  if (refusal.violation == nullptr) return;
  std::fprintf(stderr, "%s double: violation: %s: %s\n", library, std::string(call).c_str(),
               refusal.violation);
  Count("violations", 1);
}

}  // namespace cuda_double

int64_t cuda_double_count(const char* counter) {
  const size_t index = cuda_double::CounterIndex(counter);
  const std::lock_guard lock(cuda_double::counters_mutex);
  return index < std::size(cuda_double::counters) ? cuda_double::counters[index] : -1;
}
