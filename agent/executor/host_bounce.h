#pragma once

#include <memory>

#include "agent/executor/executor.h"

namespace weightsync::executor {

// Only one GPU's executor can reach the device window. When a task's data is there and its shard is on the
// CPU, on another GPU or left to torch, this passes the data through a host buffer. It must outlive the
// executors, which pin that buffer.
class HostBounce {
 public:
  // Call it before the task runs. It points the task at the buffer.
  // `window` is the executor that has the device window.
  void Begin(Task& task, Executor& window, const Memory& list);
  // Call it after the task has run.
  void End(Executor& window, const Memory& list);

 private:
  // The driver pins whole pages, of up to this size.
  struct alignas(64 << 10) Buffer {
    std::byte bytes[list::kMaxStepBytes];
  };

  std::unique_ptr<Buffer> buffer_;
  Memory memory_;
  Task window_copy_{};  // Its box is the task's data in the window.
};

}  // namespace weightsync::executor
