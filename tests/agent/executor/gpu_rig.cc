#include "tests/agent/executor/gpu_rig.h"

#include <dlfcn.h>

#include <cstdlib>

namespace weightsync::executor {
namespace {

std::shared_ptr<Device> OpenRigDevice(int ordinal) {
  OpenTestGpu(ordinal);  // Keeps the context, as a framework would.
  return device::OpenDevice(TestGpuUuid(ordinal), int64_t{1} << 30).value();
}

}  // namespace

DriverLookup TestDriver() {
  const char* const path = std::getenv("WEIGHTSYNC_CUDA_LIBRARY");  // NOLINT(concurrency-mt-unsafe)
  static void* const library = dlopen(path != nullptr ? path : "libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return {dlsym, library};
}

GpuRig::GpuRig(int ordinal, bool device_window, const DriverLookup& driver)
    : device_window_(device_window),
      device_(OpenRigDevice(ordinal)),
      executor_(CreateGpuExecutor(driver, ordinal)) {}

Memory GpuRig::Place(Role role, const Bytes& bytes) {
  const bool window = role == kSlots && device_window_;
  if (role != kTensors && !window) return Rig::Place(role, bytes);
  const std::shared_ptr<device::DeviceMemory> memory =
      device_->Allocate(window ? device::DeviceTag::kWindow : device::DeviceTag::kBuffer, std::ssize(bytes))
          .value();
  WriteBytes(device_.get(), memory->data(), bytes);
  Memory placed = window ? executor_->Import(memory->Export().value().get(), memory->bytes())
                         : Memory{.data = memory->data(), .writable = true, .on_device = true};
  placed.bytes = std::ssize(bytes);
  on_device_[placed.data] = memory;
  return placed;
}

Bytes GpuRig::Fetch(const Memory& memory) {
  if (!memory.on_device) return Rig::Fetch(memory);
  return ReadBytes(device_.get(), on_device_.at(memory.data)->data(), memory.bytes);
}

void GpuRig::Remove(const Memory& memory) {
  if (!memory.on_device) return Rig::Remove(memory);
  executor_->Forget(memory);
  on_device_.erase(memory.data);
}

}  // namespace weightsync::executor
