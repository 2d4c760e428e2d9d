#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace weightsync::memory {

struct CgroupMemory {
  std::optional<int64_t> limit;
  // Without the inactive page cache, which the kernel drops before it kills.
  int64_t used = 0;
  int64_t oom_kills = 0;
};

// Reads the memory controller of a cgroup, v1 or v2. It never writes.
class Cgroup {
 public:
  // This process's, with the ancestors that it can see. `root` is the folder that holds /proc and the mounts.
  static Cgroup Own(const std::filesystem::path& root = "/");
  explicit Cgroup(std::vector<std::filesystem::path> levels = {}) : levels_(std::move(levels)) {}

  // Of the level with the least room, or the innermost if none has a limit. Nothing if none can be read.
  std::optional<CgroupMemory> Read() const;

 private:
  std::vector<std::filesystem::path> levels_;  // Innermost first.
};

struct MachineMemory {
  int64_t total = 0;
  int64_t available = 0;
  // What is not allocatable. How much of it the system uses already cannot be seen from a container.
  int64_t reserved = 0;
};

// Reads the memory of the whole machine, which no cgroup of a container tells.
class Machine {
 public:
  Machine() = default;
  // With `allocatable`, the rest of the machine's memory is reserved for others, as a kubelet reserves it.
  Machine(std::filesystem::path meminfo, std::optional<int64_t> allocatable)
      : meminfo_(std::move(meminfo)), allocatable_(allocatable) {}

  std::optional<MachineMemory> Read() const;

 private:
  std::filesystem::path meminfo_;
  std::optional<int64_t> allocatable_;
};

// The anonymous and shared memory that this process has touched.
int64_t ResidentBytes();

}  // namespace weightsync::memory
