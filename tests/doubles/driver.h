#pragma once

#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "tests/doubles/control.h"
#include "tests/doubles/cpu_launch.h"

// What the files of the driver's double share, and what NCCL's double uses of it. Unless it says otherwise,
// a function here needs DriverMutex, and may throw a Refusal.
namespace cuda_double {

inline constexpr uint64_t kGranularity = 2 << 20;

std::mutex& DriverMutex();

// Never destroyed, as threads may outlive main.
template <typename T>
T& Lasting() {
  static T* const value = new T;
  return *value;
}

// Objects that the caller knows by a handle. No handle is given twice, so a stale one is always noticed.
template <typename Handle, typename Object>
struct Handles {
  Handle Add(std::shared_ptr<Object> object) {
    const auto handle = reinterpret_cast<Handle>(last += 16);  // NOLINT(performance-no-int-to-ptr)
    live.emplace(handle, std::move(object));
    return handle;
  }
  std::shared_ptr<Object> Find(Handle handle, int result, const char* violation) const {
    const auto found = live.find(handle);
    Require(found != live.end(), result, violation);
    return found->second;
  }

  std::map<Handle, std::shared_ptr<Object>> live;
  unsigned long long last = 0;
};

// cuda_context.cc

// A device's primary context.
struct Context {
  int device;  // Its number in CUDA_DOUBLE_DEVICES, which all processes agree on.
  int references = 0;
  std::atomic<CUresult> error = CUDA_SUCCESS;  // Of queued work. Only a new process is rid of it.
};

// Runs the body of the driver's function `name` under DriverMutex, after any fault that is set for it.
CUresult Call(std::string_view name, const std::function<void()>& body);
CUresult CallWithoutFault(std::string_view name, const std::function<void()>& body);

Context& ContextOf(CUdevice ordinal);
Context& ContextOf(CUcontext handle);
bool Sees(int device);
// Refuses a context that has failed.
Context& CurrentContext();

// cuda_memory.cc

struct Allocation;

struct Mapping {
  ~Mapping();
  std::byte* HostAddress(uint64_t device_pointer) const { return host + (device_pointer - address); }

  std::shared_ptr<Allocation> allocation;  // Null if it is from cuMemAlloc.
  int device;
  uint64_t address;
  uint64_t bytes;
  std::byte* host;
  std::map<int, CUmemAccess_flags> access;  // By device.
  std::atomic<bool> mapped = true;
};

enum class Access { kRead, kWrite };

// The one mapping that holds the whole range, if `device` has that access to it. It refuses with `result`.
std::shared_ptr<const Mapping> Reach(uint64_t address, uint64_t bytes, int device, Access access, int result);
// For work that was queued earlier. It needs no lock.
void RequireStillMapped(const Mapping& mapping);

// cuda_host.cc

// Whether a copy's range on the host is registered. It must be so wholly or not at all.
bool IsRegistered(const void* data, uint64_t bytes);
void DropRegistrations(const Context& context);
// The registered or adopted range that holds a kernel's access. None if it begins in neither.
std::optional<Range> ReachOnHost(uint64_t address, uint64_t bytes, int device, Access access);

// cuda_stream.cc

// Returns the context that the stream belongs to.
Context& OwnerOf(CUstream stream);
// `work` runs later, with no lock. If it throws a Refusal, that becomes the context's error.
void Enqueue(CUstream stream, const char* name, std::function<void()> work);
// The same, for a stream that must be the current context's.
void EnqueueHere(CUstream stream, const char* name, std::function<void()> work);
void DropStreams(const Context& context);

}  // namespace cuda_double
