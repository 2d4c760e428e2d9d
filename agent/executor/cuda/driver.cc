#include "agent/executor/cuda/driver.h"

namespace weightsync::executor {

Driver::Driver(const DriverLookup& lookup) : lookup_(lookup) { cuInit(0); }

CUdevice Driver::DeviceAt(int ordinal) const {
  CUdevice device = 0;
  cuDeviceGet(&device, ordinal);
  return device;
}

void* Driver::Find(const char* symbol) const {
  void* const found = lookup_.find(lookup_.library, symbol);
  if (found == nullptr) throw Failure(std::string("NVIDIA's driver is too old: it has no ") + symbol + ".");
  return found;
}

void Driver::Check(const char* name, CUresult result) const {
  if (result == CUDA_SUCCESS) return;
  const char* error = nullptr;
  const char* text = nullptr;
  if (cuGetErrorName.Try(result, &error) != CUDA_SUCCESS ||
      cuGetErrorString.Try(result, &text) != CUDA_SUCCESS)
    throw Failure(std::string(name) + " failed with error " + std::to_string(result) + ".");
  throw Failure(std::string(name) + " failed with " + error + " (" + text + ").");
}

Context::Scope::Scope(const Context& context) : driver_(context.driver_) {
  driver_.cuCtxPushCurrent(context.handle_);
}

Context::Scope::~Scope() {
  CUcontext popped = nullptr;
  driver_.cuCtxPopCurrent.Try(&popped);
}

Context::Context(const DriverLookup& lookup, int ordinal)
    : driver_(lookup), device_(driver_.DeviceAt(ordinal)) {
  driver_.cuDevicePrimaryCtxRetain(&handle_, device_);
}

Context::~Context() { driver_.cuDevicePrimaryCtxRelease.Try(device_); }

Cleanup::~Cleanup() {
  try {
    const Context::Scope scope(*context_);
    for (; !calls_.empty(); calls_.pop_back()) calls_.back()();
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch)
    // The driver has shut down, as it does at exit, and has taken everything back itself.
  }
}

}  // namespace weightsync::executor
