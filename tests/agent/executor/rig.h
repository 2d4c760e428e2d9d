#pragma once

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "agent/executor/executor.h"

namespace weightsync::executor {

using Bytes = std::vector<std::byte>;

enum Role { kTensors, kWindow, kSlots, kStore, kRoles };

// An executor, and memory that it can reach. Unless a subclass says otherwise, all of that is the host's.
class Rig {
 public:
  virtual ~Rig() = default;

  virtual Executor& executor() = 0;

  // New memory that holds `bytes`. It begins at a page, and the store's is read-only.
  virtual Memory Place(Role role, const Bytes& bytes) {
    void* const data = mmap(nullptr, bytes.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    std::copy(bytes.begin(), bytes.end(), static_cast<std::byte*>(data));
    if (role == kStore) mprotect(data, bytes.size(), PROT_READ);
    return {static_cast<std::byte*>(data), std::ssize(bytes), role != kStore};
  }

  virtual Bytes Fetch(const Memory& memory) { return {memory.data, memory.data + memory.bytes}; }

  virtual void Remove(const Memory& memory) {
    executor().Forget(memory);
    munmap(memory.data, memory.bytes);
  }
};

struct Backend {
  std::string name;
  // Null if this machine lacks the device.
  std::function<std::unique_ptr<Rig>()> create;
};

inline void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }

// What every executor passes. An executor joins by instantiating it.
class ExecutorTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    rig_ = GetParam().create();
    if (rig_ == nullptr) GTEST_SKIP() << "There is no GPU.";
  }

  std::unique_ptr<Rig> rig_;
};

}  // namespace weightsync::executor
