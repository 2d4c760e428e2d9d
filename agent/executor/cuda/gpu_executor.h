#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "agent/executor/executor.h"

namespace weightsync::executor {

// Finds a function of NVIDIA's driver by its name, or gives null. dlsym is one, with the driver's handle.
struct DriverLookup {
  void* (*find)(void* library, const char* name);
  void* library;
};

struct GpuIdentity {
  std::string uuid;    // As nvidia-smi prints it. Ordinals differ between containers.
  int numa_node = -1;  // Of the host memory that is nearest to it, or -1 if that is not known.
};

// An executor in the rank's own context. Every method leaves the thread's current context as it was, and
// throws Failure with the name of the driver's function and its result.
class GpuExecutor : public Executor {
 public:
  // Orders all later tasks after the work that is now queued on `stream`, a CUstream.
  virtual void Follow(void* stream) = 0;

  // Maps the device window that the agent has exported. The descriptor may be closed afterwards. The
  // result holds until it is given to Forget.
  virtual Memory Import(int descriptor, int64_t bytes) = 0;

  // Why some host memory could not be pinned, or nothing. Such memory still serves, more slowly.
  virtual const std::string& unpinned() const = 0;
};

// The NUMA node of the PCI device `bus_id`, or -1. `devices` is sysfs's folder of PCI devices.
int NumaNodeOf(const std::string& devices, std::string bus_id);

// It makes no context.
GpuIdentity IdentifyGpu(const DriverLookup& driver, int ordinal);

// Takes all the device memory that it will ever use.
std::unique_ptr<GpuExecutor> CreateGpuExecutor(const DriverLookup& driver, int ordinal);

}  // namespace weightsync::executor
