// The double's copies. The driver may finish one of pageable memory before it returns, but need not, and the
// double never does.

#include <cstring>

#include "tests/doubles/driver.h"

namespace cuda_double {
namespace {

constexpr uint64_t kMostPitch = INT32_MAX;

// One side of a copy.
struct Side {
  std::byte* host;
  std::shared_ptr<const Mapping> mapping;  // Null on the host.
  bool pageable = false;
  uint64_t pitch = 0;
};

Side OnHost(const void* data, uint64_t bytes) {
  Require(data != nullptr, CUDA_ERROR_INVALID_VALUE, "the host address is null");
  return {static_cast<std::byte*>(const_cast<void*>(data)), nullptr, !IsRegistered(data, bytes)};
}

Side OnDevice(CUdeviceptr address, uint64_t bytes, Access access, const Context& user = CurrentContext()) {
  std::shared_ptr<const Mapping> mapping =
      Reach(address, bytes, user.device, access, CUDA_ERROR_INVALID_VALUE);
  return {mapping->HostAddress(address), mapping};
}

Side SideOfRows(CUmemorytype type, const void* host, CUdeviceptr device, uint64_t pitch,
                const CUDA_MEMCPY2D& copy, Access access) {
  Require(type == CU_MEMORYTYPE_HOST || type == CU_MEMORYTYPE_DEVICE, CUDA_ERROR_INVALID_VALUE,
          "the memory is neither the host's nor a device's");
  Require(pitch >= copy.WidthInBytes && pitch <= kMostPitch, CUDA_ERROR_INVALID_VALUE,
          "the pitch is less than a row, or too large");
  const uint64_t span = (copy.Height - 1) * pitch + copy.WidthInBytes;
  Side side = type == CU_MEMORYTYPE_HOST ? OnHost(host, span) : OnDevice(device, span, access);
  side.pitch = pitch;
  return side;
}

void EnqueueCopy(CUstream stream, const Side& to, const Side& from, uint64_t row_bytes, uint64_t rows = 1) {
  Require(rows > 1 || to.host + row_bytes <= from.host || from.host + row_bytes <= to.host,
          CUDA_ERROR_INVALID_VALUE, "the ranges overlap");
  EnqueueHere(stream, "a copy", [=] {
    for (const Side* side : {&to, &from}) {
      if (side->mapping != nullptr) RequireStillMapped(*side->mapping);
    }
    for (uint64_t row = 0; row < rows; ++row)
      std::memcpy(to.host + row * to.pitch, from.host + row * from.pitch, row_bytes);
  });
  const auto bytes = static_cast<int64_t>(row_bytes * rows);
  Count(from.mapping == nullptr ? "host_to_device_bytes"
        : to.mapping == nullptr ? "device_to_host_bytes"
                                : "device_to_device_bytes",
        bytes);
  if (to.pageable || from.pageable) Count("pageable_bytes", bytes);
}

}  // namespace

extern "C" {

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, size_t ByteCount, CUstream hStream) {
  return Call(__func__, [&] {
    EnqueueCopy(hStream, OnDevice(dstDevice, ByteCount, Access::kWrite), OnHost(srcHost, ByteCount),
                ByteCount);
  });
}

CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
  return Call(__func__, [&] {
    EnqueueCopy(hStream, OnHost(dstHost, ByteCount), OnDevice(srcDevice, ByteCount, Access::kRead),
                ByteCount);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream) {
  return Call(__func__, [&] {
    EnqueueCopy(hStream, OnDevice(dstDevice, ByteCount, Access::kWrite),
                OnDevice(srcDevice, ByteCount, Access::kRead), ByteCount);
  });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                           CUcontext srcContext, size_t ByteCount, CUstream hStream) {
  return Call(__func__, [&] {
    EnqueueCopy(hStream, OnDevice(dstDevice, ByteCount, Access::kWrite, ContextOf(dstContext)),
                OnDevice(srcDevice, ByteCount, Access::kRead, ContextOf(srcContext)), ByteCount);
  });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* pCopy, CUstream hStream) {
  return Call(__func__, [&] {
    const CUDA_MEMCPY2D& copy = *pCopy;
    Require((copy.srcXInBytes | copy.srcY | copy.dstXInBytes | copy.dstY) == 0, CUDA_ERROR_NOT_SUPPORTED,
            "the double takes no offsets");
    if (copy.Height == 0) return;
    EnqueueCopy(
        hStream,
        SideOfRows(copy.dstMemoryType, copy.dstHost, copy.dstDevice, copy.dstPitch, copy, Access::kWrite),
        SideOfRows(copy.srcMemoryType, copy.srcHost, copy.srcDevice, copy.srcPitch, copy, Access::kRead),
        copy.WidthInBytes, copy.Height);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  return Call(__func__, [&] {
    EnqueueHere(hStream, "cuMemsetD8Async", [to = OnDevice(dstDevice, N, Access::kWrite), uc, N] {
      RequireStillMapped(*to.mapping);
      std::memset(to.host, uc, N);
    });
  });
}

}  // extern "C"
}  // namespace cuda_double
