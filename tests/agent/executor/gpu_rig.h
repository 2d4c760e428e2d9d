#pragma once

#include <map>

#include "agent/executor/cuda/gpu_executor.h"
#include "tests/agent/executor/rig.h"
#include "tests/doubles/test_gpu.h"

namespace weightsync::executor {

// The real driver or its double, as test_gpu.h chooses.
DriverLookup TestDriver();

// The tensors are in a GPU's memory. With `device_window` the slots are too, imported as a rank does it.
class GpuRig final : public Rig {
 public:
  explicit GpuRig(int ordinal = 0, bool device_window = false, const DriverLookup& driver = TestDriver());

  GpuExecutor& executor() override { return *executor_; }
  Device& device() { return *device_; }

  Memory Place(Role role, const Bytes& bytes) override;
  Bytes Fetch(const Memory& memory) override;
  void Remove(const Memory& memory) override;

 private:
  const bool device_window_;
  const std::shared_ptr<Device> device_;
  const std::unique_ptr<GpuExecutor> executor_;
  std::map<const std::byte*, std::shared_ptr<device::DeviceMemory>> on_device_;
};

}  // namespace weightsync::executor
