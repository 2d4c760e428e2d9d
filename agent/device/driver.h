#pragma once

#include <cuda.h>

#include "agent/device/library.h"

namespace weightsync::device {

// All that the agent calls in the CUDA driver. No function may be called unless `status` is OK.
struct Driver {
  // Loaded and initialised by the first call.
  static const Driver& Get() {
    static const Driver* const driver = [] {
      auto* made = new Driver;  // Never destroyed: threads may outlive main.
      made->status = made->library.status();
      const CUresult result = made->status.ok() ? made->cuInit(0) : CUDA_SUCCESS;
      made->status.Update(made->Explain("cuInit", result));
      made->broken = !made->status.ok() && made->library.found() && result != CUDA_ERROR_NO_DEVICE &&
                     result != CUDA_ERROR_STUB_LIBRARY;
      return made;
    }();
    return *driver;
  }

  // An error names the function and the driver's result.
  template <typename Signature, typename... Arguments>
  absl::Status Try(const Function<Signature>& function, Arguments... arguments) const {
    return Explain(function.name(), function(arguments...));
  }

  absl::Status Explain(const char* call, CUresult result) const {
    if (result == CUDA_SUCCESS) return absl::OkStatus();
    const char* name = nullptr;
    const char* text = nullptr;
    if (cuGetErrorName(result, &name) != CUDA_SUCCESS || cuGetErrorString(result, &text) != CUDA_SUCCESS)
      return Unavailable(call, " failed with error ", static_cast<int>(result), ".");
    return Unavailable(call, " failed with ", name, " (", text, ").");
  }

  Library library{"the CUDA driver", "WEIGHTSYNC_CUDA_LIBRARY", "libcuda.so.1"};
  absl::Status status;
  bool broken = false;  // It is installed, and a lack of GPUs is not why it failed.

  WEIGHTSYNC_FUNCTION(cuInit);
  WEIGHTSYNC_FUNCTION(cuDriverGetVersion);
  WEIGHTSYNC_FUNCTION(cuGetErrorName);
  WEIGHTSYNC_FUNCTION(cuGetErrorString);

  WEIGHTSYNC_FUNCTION(cuDeviceGetCount);
  WEIGHTSYNC_FUNCTION(cuDeviceGet);
  // Under MIG, what CUDA 12 calls cuDeviceGetUuid gives the whole GPU's, and not the instance's.
  WEIGHTSYNC_FUNCTION(cuDeviceGetUuid_v2);
  WEIGHTSYNC_FUNCTION(cuDeviceGetName);
  WEIGHTSYNC_FUNCTION(cuDeviceGetAttribute);
  WEIGHTSYNC_FUNCTION(cuDeviceCanAccessPeer);
  WEIGHTSYNC_FUNCTION(cuDevicePrimaryCtxRetain);
  WEIGHTSYNC_FUNCTION(cuDevicePrimaryCtxRelease);
  WEIGHTSYNC_FUNCTION(cuCtxSetCurrent);

  WEIGHTSYNC_FUNCTION(cuMemGetAllocationGranularity);
  WEIGHTSYNC_FUNCTION(cuMemCreate);
  WEIGHTSYNC_FUNCTION(cuMemRelease);
  WEIGHTSYNC_FUNCTION(cuMemAddressReserve);
  WEIGHTSYNC_FUNCTION(cuMemAddressFree);
  WEIGHTSYNC_FUNCTION(cuMemMap);
  WEIGHTSYNC_FUNCTION(cuMemUnmap);
  WEIGHTSYNC_FUNCTION(cuMemSetAccess);
  WEIGHTSYNC_FUNCTION(cuMemExportToShareableHandle);
  WEIGHTSYNC_FUNCTION(cuMemImportFromShareableHandle);
  WEIGHTSYNC_FUNCTION(cuMemHostRegister);
  WEIGHTSYNC_FUNCTION(cuMemHostUnregister);

  WEIGHTSYNC_FUNCTION(cuModuleLoadData);
  WEIGHTSYNC_FUNCTION(cuModuleUnload);
  WEIGHTSYNC_FUNCTION(cuModuleGetFunction);
  WEIGHTSYNC_FUNCTION(cuLaunchKernel);

  WEIGHTSYNC_FUNCTION(cuStreamCreate);
  WEIGHTSYNC_FUNCTION(cuStreamDestroy);
  WEIGHTSYNC_FUNCTION(cuStreamQuery);
  WEIGHTSYNC_FUNCTION(cuMemcpyHtoDAsync);
  WEIGHTSYNC_FUNCTION(cuMemcpyDtoHAsync);
  WEIGHTSYNC_FUNCTION(cuMemcpyDtoDAsync);
  WEIGHTSYNC_FUNCTION(cuMemcpyPeerAsync);
  WEIGHTSYNC_FUNCTION(cuMemcpy2DAsync);
  WEIGHTSYNC_FUNCTION(cuMemsetD8Async);
};

inline CUdeviceptr AddressOf(const std::byte* data) { return reinterpret_cast<CUdeviceptr>(data); }

}  // namespace weightsync::device
