#pragma once

#include <map>
#include <memory>
#include <string>

#include "agent/executor/cuda/driver.h"

namespace weightsync::executor {

// Where one device reaches the memory that the agent shares. Reach and Import need its context current.
class MemoryMap {
 public:
  explicit MemoryMap(std::shared_ptr<const Context> context) : context_(std::move(context)) {}

  // The device's address of `place`, which is in `memory`. Host memory is pinned the first time, and if that
  // fails, the address is 0.
  uint64_t Reach(const Memory& memory, const void* place);

  // These are as in GpuExecutor.
  Memory Import(int descriptor, int64_t bytes);
  void Forget(const Memory& memory) { mapped_.erase(memory.data); }
  const std::string& unpinned() const { return unpinned_; }

 private:
  struct Mapped {
    CUdeviceptr address = 0;
    std::shared_ptr<const Cleanup> hold;
  };

  Mapped Pin(const Memory& memory);

  const std::shared_ptr<const Context> context_;
  std::map<const std::byte*, Mapped> mapped_;
  std::string unpinned_;
};

}  // namespace weightsync::executor
