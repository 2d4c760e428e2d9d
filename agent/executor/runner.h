#pragma once

#include <map>
#include <memory>

#include "agent/executor/cuda/gpu_executor.h"
#include "agent/executor/executor.h"
#include "agent/executor/parser.h"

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

// Runs an agent's lists in one rank. It holds the memory that the agent shares, and each device's executor.
// weightsync_rank.h describes the methods. They throw Failure.
class Runner {
 public:
  Runner(bool writable, std::string_view simd, std::byte* inbound, std::byte* outbound);
  ~Runner();
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  void Map(uint32_t memory, int descriptor, int64_t offset, int64_t bytes, bool writable);
  void Import(int device, int descriptor, int64_t bytes);
  void Unmap(uint32_t memory);

  void AddExecutor(int device, const DriverLookup& driver);
  void DropExecutor(int device);
  GpuExecutor& Gpu(int device) const;

  void Bind(std::span<const ws_shard> shards, const ws_marks* marks);

  // Both return false when they need the caller to make `copy`.
  bool Run(uint32_t memory, int64_t offset, int64_t bytes, ws_copy& copy);
  bool Resume(ws_copy& copy);

  // Returns false if it leaves some to the caller.
  bool Measure(std::span<const ws_blocks> boxes, uint8_t* left);

 private:
  bool Advance(ws_copy& copy);
  bool NeedsBounce(size_t task) const;
  Executor* ExecutorOf(int device) const;
  void RequestCopy(const Task& task, const Location& location, ws_copy& copy) const;
  void FinishCopy(Task& task) const;

  // It also fingerprints and diffs the boxes that the caller copies for devices with no executor.
  const std::unique_ptr<Executor> cpu_;
  bool cpu_has_tensors_ = false;
  HostBounce bounce_;
  bool bouncing_ = false;  // The next task goes through `bounce_`.
  std::map<int, std::unique_ptr<GpuExecutor>> gpus_;
  int importer_ = -1;  // The GPU that has the device window.
  std::byte* const inbound_;
  std::byte* const outbound_;
  Scope scope_;
  ParsedList list_;
  size_t next_ = 0;  // Of the list's tasks.
  bool awaits_copy_ = false;
};

}  // namespace weightsync::executor
