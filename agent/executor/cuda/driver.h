#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "agent/executor/cuda/gpu_executor.h"

namespace weightsync::executor {

// All that the rank calls in the CUDA driver. None of it is newer than CUDA 11.4.
class Driver {
 public:
  template <typename Signature>
  class Function;

  template <typename... Arguments>
  class Function<CUresult(Arguments...)> {
   public:
    Function(const Driver& driver, const char* name, const char* symbol)
        : driver_(driver),
          name_(name),
          call_(reinterpret_cast<CUresult (*)(Arguments...)>(driver.Find(symbol))) {}

    // Throws Failure.
    void operator()(Arguments... arguments) const { driver_.Check(name_, call_(arguments...)); }
    CUresult Try(Arguments... arguments) const { return call_(arguments...); }

   private:
    const Driver& driver_;
    const char* name_;
    CUresult (*call_)(Arguments...);
  };

  // Finds the functions, and initialises the driver.
  explicit Driver(const DriverLookup& lookup);
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;

  CUdevice DeviceAt(int ordinal) const;

 private:
  void* Find(const char* symbol) const;
  void Check(const char* name, CUresult result) const;

  const DriverLookup lookup_;

 public:
// cuda.h renames some functions by macro, to the version that it describes, and that is the symbol to find.
#define RANK_SYMBOL(name) #name
// NOLINTBEGIN(bugprone-macro-parentheses)
#define RANK_FUNCTION(name) \
  const Function<decltype(::name)> name { *this, #name, RANK_SYMBOL(name) }
  // NOLINTEND(bugprone-macro-parentheses)
  RANK_FUNCTION(cuInit);
  RANK_FUNCTION(cuGetErrorName);
  RANK_FUNCTION(cuGetErrorString);

  RANK_FUNCTION(cuDeviceGet);
  // Under MIG, what CUDA 12 calls cuDeviceGetUuid gives the whole GPU's, and not the instance's.
  RANK_FUNCTION(cuDeviceGetUuid_v2);
  RANK_FUNCTION(cuDeviceGetPCIBusId);
  RANK_FUNCTION(cuDevicePrimaryCtxRetain);
  RANK_FUNCTION(cuDevicePrimaryCtxRelease);
  RANK_FUNCTION(cuCtxPushCurrent);
  RANK_FUNCTION(cuCtxPopCurrent);

  RANK_FUNCTION(cuMemAlloc);
  RANK_FUNCTION(cuMemFree);
  RANK_FUNCTION(cuMemHostAlloc);
  RANK_FUNCTION(cuMemFreeHost);
  RANK_FUNCTION(cuMemHostRegister);
  RANK_FUNCTION(cuMemHostUnregister);
  RANK_FUNCTION(cuMemHostGetDevicePointer);

  RANK_FUNCTION(cuMemImportFromShareableHandle);
  RANK_FUNCTION(cuMemRelease);
  RANK_FUNCTION(cuMemAddressReserve);
  RANK_FUNCTION(cuMemAddressFree);
  RANK_FUNCTION(cuMemMap);
  RANK_FUNCTION(cuMemUnmap);
  RANK_FUNCTION(cuMemSetAccess);

  RANK_FUNCTION(cuModuleLoadData);
  RANK_FUNCTION(cuModuleUnload);
  RANK_FUNCTION(cuModuleGetFunction);
  RANK_FUNCTION(cuLaunchKernel);

  RANK_FUNCTION(cuStreamCreate);
  RANK_FUNCTION(cuStreamDestroy);
  RANK_FUNCTION(cuStreamSynchronize);
  RANK_FUNCTION(cuStreamWaitEvent);
  RANK_FUNCTION(cuEventCreate);
  RANK_FUNCTION(cuEventDestroy);
  RANK_FUNCTION(cuEventRecord);
  RANK_FUNCTION(cuMemcpyHtoDAsync);
  RANK_FUNCTION(cuMemcpyDtoHAsync);
#undef RANK_FUNCTION
#undef RANK_SYMBOL
};

// A reference to a device's primary context, which is the one that the framework uses.
class Context {
 public:
  // Makes the context the thread's current one while it lasts.
  class Scope {
   public:
    explicit Scope(const Context& context) : driver_(context.driver_) {
      driver_.cuCtxPushCurrent(context.handle_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      CUcontext popped = nullptr;
      driver_.cuCtxPopCurrent.Try(&popped);
    }

   private:
    const Driver& driver_;
  };

  Context(const DriverLookup& lookup, int ordinal) : driver_(lookup), device_(driver_.DeviceAt(ordinal)) {
    driver_.cuDevicePrimaryCtxRetain(&handle_, device_);
  }
  ~Context() { driver_.cuDevicePrimaryCtxRelease.Try(device_); }

  const Driver& driver() const { return driver_; }
  CUdevice device() const { return device_; }

 private:
  const Driver driver_;
  const CUdevice device_;
  CUcontext handle_ = nullptr;
};

// Frees driver resources when it is destroyed, in reverse order and in their context, which it keeps alive.
class Cleanup {
 public:
  explicit Cleanup(std::shared_ptr<const Context> context) : context_(std::move(context)) {}
  Cleanup(const Cleanup&) = delete;
  Cleanup& operator=(const Cleanup&) = delete;
  ~Cleanup();

  // `function` is one of the context's driver.
  template <typename Function, typename... Arguments>
  void Add(const Function& function, Arguments... arguments) {
    calls_.emplace_back([&function, arguments...] { function.Try(arguments...); });
  }

 private:
  const std::shared_ptr<const Context> context_;
  std::vector<std::function<void()>> calls_;
};

}  // namespace weightsync::executor
