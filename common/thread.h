#pragma once

#include <system_error>
#include <thread>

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

}  // namespace weightsync
