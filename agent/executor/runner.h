#pragma once

#include <map>
#include <memory>
#include <string>

#include "agent/executor/cuda/gpu_executor.h"
#include "agent/executor/detour.h"
#include "agent/executor/parser.h"

namespace weightsync::executor {

// One rank's arm of the agent: the memory that it has been given, and an executor for each of its devices.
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

 private:
  bool Advance(ws_copy& copy);
  bool NeedsDetour(size_t task) const;
  Executor* ExecutorOf(int device) const;
  void RequestCopy(const Task& task, const Site& site, ws_copy& copy) const;
  void FinishCopy(Task& task) const;

  // It also does the arithmetic for tensors that the caller copies.
  const std::unique_ptr<Executor> cpu_;
  bool cpu_has_tensors_ = false;
  Detour detour_;
  bool on_detour_ = false;  // The next task is.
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
