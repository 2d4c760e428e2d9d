// The double's entry, its devices and their contexts.

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "tests/doubles/driver.h"

namespace cuda_double {
namespace {

bool initialized = false;
thread_local std::vector<Context*> context_stack;

std::deque<Context>& Contexts() { return Lasting<std::deque<Context>>(); }

void FindDevices() {
  const char* list = std::getenv("CUDA_DOUBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  for (const char* next = list != nullptr ? list : "0,1"; *next != '\0';) {
    char* end = nullptr;
    const auto device = static_cast<int>(std::strtol(next, &end, 10));
    Require(end != next && device >= 0 && device < 255, CUDA_ERROR_INVALID_DEVICE,
            "CUDA_DOUBLE_DEVICES is malformed");
    Contexts().emplace_back().device = device;
    next = *end == ',' ? end + 1 : end;
  }
}

int AttributeOf(int device, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
      return device + 1;
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
      return FaultOf("compute-mode") == "exclusive" ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS
                                                    : CU_COMPUTEMODE_DEFAULT;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return 1;
    default:
      throw Refusal{CUDA_ERROR_INVALID_VALUE, "the double does not know this attribute"};
  }
}

struct ErrorText {
  CUresult result;
  const char* name;
  const char* text;
};

#define ERROR_TEXT(name, text) \
  ErrorText { name, #name, text }
constexpr ErrorText kErrorTexts[] = {
    ERROR_TEXT(CUDA_SUCCESS, "no error"),
    ERROR_TEXT(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    ERROR_TEXT(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    ERROR_TEXT(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    ERROR_TEXT(CUDA_ERROR_DEVICE_UNAVAILABLE, "CUDA-capable device(s) is/are busy or unavailable"),
    ERROR_TEXT(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR_TEXT(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    ERROR_TEXT(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid"),
    ERROR_TEXT(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    ERROR_TEXT(CUDA_ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    ERROR_TEXT(CUDA_ERROR_ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"),
    ERROR_TEXT(CUDA_ERROR_OPERATING_SYSTEM, "OS call failed or operation not supported on this OS"),
    ERROR_TEXT(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    ERROR_TEXT(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    ERROR_TEXT(CUDA_ERROR_NOT_READY, "device not ready"),
    ERROR_TEXT(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR_TEXT(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR_TEXT(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
               "part or all of the requested memory range is already mapped"),
    ERROR_TEXT(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
               "pointer does not correspond to a registered memory region"),
    ERROR_TEXT(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"),
    ERROR_TEXT(CUDA_ERROR_LAUNCH_FAILED, "unspecified launch failure"),
    ERROR_TEXT(CUDA_ERROR_NOT_PERMITTED, "operation not permitted"),
    ERROR_TEXT(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
    ERROR_TEXT(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
               "system has unsupported display driver / cuda driver combination"),
    ERROR_TEXT(CUDA_ERROR_UNKNOWN, "unknown error"),
};
#undef ERROR_TEXT

CUresult Describe(CUresult result, const char* ErrorText::*field, const char** out) {
  *out = nullptr;
  for (const ErrorText& error : kErrorTexts) {
    if (error.result == result) *out = error.*field;
  }
  return *out != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

std::mutex& DriverMutex() { return Lasting<std::mutex>(); }

CUresult Call(std::string_view name, const std::function<void()>& body) {
  if (name.ends_with("_v2")) name.remove_suffix(3);
  const std::string fault = FaultOf(name);
  if (fault.starts_with("fail:")) return static_cast<CUresult>(std::strtol(&fault[5], nullptr, 10));
  if (fault == "crash") std::raise(SIGKILL);
  if (fault == "hang") Linger(name, fault);
  return CallWithoutFault(name, body);
}

CUresult CallWithoutFault(std::string_view name, const std::function<void()>& body) {
  try {
    const std::lock_guard lock(DriverMutex());
    Require(initialized || name == "cuInit" || name == "cuDriverGetVersion", CUDA_ERROR_NOT_INITIALIZED,
            "cuInit has not succeeded");
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    Report("cuda", name, refusal);
    return static_cast<CUresult>(refusal.result);
  }
}

Context& ContextOf(CUdevice ordinal) {
  Require(ordinal >= 0 && ordinal < std::ssize(Contexts()), CUDA_ERROR_INVALID_DEVICE,
          "there is no such device");
  return Contexts()[ordinal];
}

Context& ContextOf(CUcontext handle) {
  for (Context& context : Contexts()) {
    if (reinterpret_cast<CUcontext>(&context) == handle && context.references > 0) return context;
  }
  throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "the context is not retained"};
}

bool Sees(int device) {
  for (const Context& context : Contexts()) {
    if (context.device == device) return true;
  }
  return false;
}

Context& CurrentContext() {
  Require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "the thread has no current context");
  Context& context = *context_stack.back();
  Require(context.references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the current context has been released");
  if (context.error != CUDA_SUCCESS) throw Refusal{context.error};
  return context;
}

extern "C" {

CUresult cuGetErrorName(CUresult error, const char** pStr) { return Describe(error, &ErrorText::name, pStr); }

CUresult cuGetErrorString(CUresult error, const char** pStr) {
  return Describe(error, &ErrorText::text, pStr);
}

CUresult cuInit(unsigned int Flags) {
  return Call(__func__, [&] {
    Require(Flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    Count("contexts", 0);
    if (Contexts().empty()) FindDevices();
    if (Contexts().empty()) throw Refusal{CUDA_ERROR_NO_DEVICE};
    initialized = true;
  });
}

CUresult cuDriverGetVersion(int* driverVersion) {
  return Call(__func__, [&] { *driverVersion = CUDA_VERSION; });
}

CUresult cuDeviceGetCount(int* count) {
  return Call(__func__, [&] { *count = static_cast<int>(Contexts().size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return Call(__func__, [&] {
    ContextOf(ordinal);
    *device = ordinal;
  });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice dev) {
  return Call(__func__, [&] {
    *uuid = {};
    uuid->bytes[15] = static_cast<char>(ContextOf(dev).device + 1);
  });
}

// No machine has this domain.
CUresult cuDeviceGetPCIBusId(char* pciBusId, int len, CUdevice dev) {
  return Call(__func__, [&] { std::snprintf(pciBusId, len, "FFFF:%02X:00.0", ContextOf(dev).device); });
}

CUresult cuDeviceGetName(char* name, int len, CUdevice dev) {
  return Call(__func__, [&] { std::snprintf(name, len, "Test double %d", ContextOf(dev).device); });
}

CUresult cuDeviceGetAttribute(int* pi, CUdevice_attribute attrib, CUdevice dev) {
  return Call(__func__, [&] { *pi = AttributeOf(ContextOf(dev).device, attrib); });
}

CUresult cuDeviceCanAccessPeer(int* canAccessPeer, CUdevice dev, CUdevice peerDev) {
  return Call(__func__, [&] {
    *canAccessPeer = &ContextOf(dev) != &ContextOf(peerDev) && FaultOf("peer-access") != "none" ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return Call(__func__, [&] {
    Context& context = ContextOf(dev);
    if (context.error != CUDA_SUCCESS) throw Refusal{context.error};
    if (context.references++ == 0) Count("contexts", 1);
    *pctx = reinterpret_cast<CUcontext>(&context);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  return Call(__func__, [&] {
    Context& context = ContextOf(dev);
    Require(context.references > 0, CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (--context.references > 0) return;
    DropStreams(context);
    DropRegistrations(context);
    Count("contexts", -1);
  });
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  return Call(__func__, [&] {
    Context* const context = ctx != nullptr ? &ContextOf(ctx) : nullptr;
    if (!context_stack.empty()) context_stack.pop_back();
    if (context != nullptr) context_stack.push_back(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  return Call(__func__, [&] {
    *pctx = context_stack.empty() ? nullptr : reinterpret_cast<CUcontext>(context_stack.back());
  });
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  return Call(__func__, [&] { context_stack.push_back(&ContextOf(ctx)); });
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  return Call(__func__, [&] {
    Require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "the thread has no current context");
    if (pctx != nullptr) *pctx = reinterpret_cast<CUcontext>(context_stack.back());
    context_stack.pop_back();
  });
}

}  // extern "C"
}  // namespace cuda_double
