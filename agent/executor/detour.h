#pragma once

#include <memory>

#include "agent/executor/executor.h"

namespace weightsync::executor {

// Takes a task's data through host memory, when that is in the device window and its shard is not with the
// window's executor: on the CPU, on another GPU, or left to torch. It must outlive the executors, which pin
// it.
class Detour {
 public:
  // Points the task at the host. `window` is the executor that has the device window.
  void Begin(Task& task, Executor& window, const Memory& list);
  // Once the task has run.
  void End(Executor& window, const Memory& list);

 private:
  // The driver pins whole pages, of up to this size.
  struct alignas(64 << 10) Buffer {
    std::byte bytes[list::kMaxStepBytes];
  };

  std::unique_ptr<Buffer> buffer_;
  Memory memory_;
  Task crossing_{};  // Its box is the task's data in the window.
};

}  // namespace weightsync::executor
