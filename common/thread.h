#pragma once

#include <system_error>
#include <thread>
#include <vector>

#include "common/status.h"

namespace weightsync {

// A limit on processes must fail the work that needed the thread, and not the whole process. `purpose`
// follows "for" in the error.
template <typename Work>
absl::StatusOr<std::jthread> StartThread(const char* purpose, Work work) {
  try {
    return std::jthread(std::move(work));
  } catch (const std::system_error& error) {
    return Unavailable("the agent cannot start a thread for ", purpose, ": ", error.code().message(),
                       ". Raise its limit on processes or memory.");
  }
}

// Calls `work` with each index below `count`, each on a thread of its own, and waits for them.
template <typename Work>
absl::Status RunSideBySide(const char* purpose, size_t count, const Work& work) {
  std::vector<std::jthread> threads(count);
  for (size_t i = 0; i < count; ++i) {
    ASSIGN_OR_RETURN(threads[i], StartThread(purpose, [&work, i] { work(i); }));
  }
  return absl::OkStatus();
}

}  // namespace weightsync
