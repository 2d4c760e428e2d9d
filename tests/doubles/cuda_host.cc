// The host memory that the double's devices reach: what is registered, and what a test has adopted.

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <limits>

#include "tests/doubles/cuda_double.h"
#include "tests/doubles/driver.h"

namespace cuda_double {
namespace {

// The device's pointer to registered memory need not be the host's, so here it never is.
constexpr uint64_t kDeviceAlias = uint64_t{1} << 62;

struct Registration {
  uint64_t bytes;
  const Context* context;
  unsigned int flags;
  bool allocated = false;  // By cuMemHostAlloc.
};
using Registrations = std::map<uint64_t, Registration>;

struct Adoption {
  uint64_t bytes;
  int ordinal;
};

Registrations& Registered() { return Lasting<Registrations>(); }
std::map<uint64_t, Adoption>& Adopted() { return Lasting<std::map<uint64_t, Adoption>>(); }

// The last one that overlaps the range, or the end.
template <typename Ranges>
auto Overlapping(Ranges& ranges, uint64_t address, uint64_t bytes) {
  auto found = ranges.lower_bound(address + bytes);
  if (found == ranges.begin()) return ranges.end();
  --found;
  return found->first + found->second.bytes > address ? found : ranges.end();
}

std::byte* PointerTo(uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

bool HostMayWrite(uint64_t address) {
  std::ifstream maps("/proc/self/maps");
  uint64_t begin = 0;
  uint64_t end = 0;
  char dash = 0;
  for (std::string rights; maps >> std::hex >> begin >> dash >> end >> rights;) {
    if (begin <= address && address < end) return rights[1] == 'w';
    maps.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return true;
}

void RequireMappedFor(const Registration& registration, int device, int result) {
  Require((registration.flags & CU_MEMHOSTREGISTER_DEVICEMAP) != 0, result,
          "the host's memory was not mapped for devices");
  Require((registration.flags & CU_MEMHOSTREGISTER_PORTABLE) != 0 || registration.context->device == device,
          result, "the host's memory was pinned for another context only");
}

bool HostHasMapped(uint64_t address, uint64_t bytes) {
  const uint64_t into_page = address % sysconf(_SC_PAGESIZE);
  return msync(PointerTo(address - into_page), into_page + bytes, MS_ASYNC) == 0;
}

Registrations::iterator Unregister(Registrations::iterator registration) {
  Count("registered_bytes", -static_cast<int64_t>(registration->second.bytes));
  if (registration->second.allocated) munmap(PointerTo(registration->first), registration->second.bytes);
  return Registered().erase(registration);
}

}  // namespace

bool IsRegistered(const void* data, uint64_t bytes) {
  const auto address = reinterpret_cast<uint64_t>(data);
  const auto found = Overlapping(Registered(), address, bytes);
  if (found == Registered().end()) return false;
  Require(found->first <= address && address + bytes <= found->first + found->second.bytes,
          CUDA_ERROR_INVALID_VALUE, "the host range passes the edge of a registered one");
  return true;
}

void DropRegistrations(const Context& context) {
  for (auto next = Registered().begin(); next != Registered().end();)
    next = next->second.context == &context ? Unregister(next) : std::next(next);
}

std::optional<Range> ReachOnHost(uint64_t address, uint64_t bytes, int device, Access access) {
  constexpr int kIllegal = CUDA_ERROR_ILLEGAL_ADDRESS;
  std::optional<Range> range;
  if (const auto found = Overlapping(Registered(), address ^ kDeviceAlias, 1); found != Registered().end()) {
    RequireMappedFor(found->second, device, kIllegal);
    Require(access == Access::kRead || (found->second.flags & CU_MEMHOSTREGISTER_READ_ONLY) == 0, kIllegal,
            "the host's memory was registered as read-only");
    range = {found->first ^ kDeviceAlias, found->second.bytes, PointerTo(found->first), Range::kHost};
  } else if (const auto tensor = Overlapping(Adopted(), address, 1); tensor != Adopted().end()) {
    Require(ContextOf(tensor->second.ordinal).device == device, kIllegal, "the tensor is another device's");
    range = {tensor->first, tensor->second.bytes, PointerTo(tensor->first), Range::kWeights};
  }
  Require(!range || address + bytes <= range->address + range->bytes, kIllegal,
          "the access passes the end of a registered or adopted range");
  return range;
}

extern "C" {

void cuda_double_adopt(void* data, uint64_t bytes, int ordinal) {
  if (bytes == 0) return;
  const std::lock_guard lock(DriverMutex());
  const auto address = reinterpret_cast<uint64_t>(data);
  while (Overlapping(Adopted(), address, bytes) != Adopted().end())
    Adopted().erase(Overlapping(Adopted(), address, bytes));
  Adopted()[address] = {bytes, ordinal};
}

void cuda_double_disown(void* data) {
  const std::lock_guard lock(DriverMutex());
  Adopted().erase(reinterpret_cast<uint64_t>(data));
}

// Its flags have the same values as those of cuMemHostRegister.
CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned int Flags) {
  return Call(__func__, [&] {
    const Context& context = CurrentContext();
    Require((Flags & ~(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)) == 0, CUDA_ERROR_INVALID_VALUE,
            "the double does not know these flags");
    void* const data = mmap(nullptr, bytesize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    Registered()[reinterpret_cast<uint64_t>(data)] = {bytesize, &context, Flags, true};
    Count("registered_bytes", static_cast<int64_t>(bytesize));
    *pp = data;
  });
}

CUresult cuMemFreeHost(void* p) {
  return Call(__func__, [&] {
    CurrentContext();
    const auto found = Registered().find(reinterpret_cast<uint64_t>(p));
    Require(found != Registered().end() && found->second.allocated, CUDA_ERROR_INVALID_VALUE,
            "cuMemHostAlloc did not give this address");
    Unregister(found);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* pdptr, void* p, unsigned int Flags) {
  return Call(__func__, [&] {
    const Context& context = CurrentContext();
    Require(Flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    const auto found = Overlapping(Registered(), reinterpret_cast<uint64_t>(p), 1);
    Require(found != Registered().end(), CUDA_ERROR_INVALID_VALUE, "the address is not registered");
    RequireMappedFor(found->second, context.device, CUDA_ERROR_INVALID_VALUE);
    *pdptr = reinterpret_cast<uint64_t>(p) ^ kDeviceAlias;
  });
}

CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned int Flags) {
  return Call(__func__, [&] {
    const Context& context = CurrentContext();
    const auto address = reinterpret_cast<uint64_t>(p);
    Require((Flags & ~(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
                       CU_MEMHOSTREGISTER_READ_ONLY)) == 0,
            CUDA_ERROR_INVALID_VALUE, "the double does not know these flags");
    Require(bytesize > 0 && HostHasMapped(address, bytesize), CUDA_ERROR_INVALID_VALUE,
            "the range is empty, or not mapped");
    Require(Overlapping(Registered(), address, bytesize) == Registered().end(),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "some of the range is registered already");
    const bool read_only = (Flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
    if (read_only && FaultOf("read-only-pinning") == "none") throw Refusal{CUDA_ERROR_NOT_SUPPORTED};
    Require(read_only || HostMayWrite(address), CUDA_ERROR_INVALID_VALUE,
            "the range is read-only, and the flags do not say so");
    Registered()[address] = {bytesize, &context, Flags};
    Count("registered_bytes", static_cast<int64_t>(bytesize));
  });
}

CUresult cuMemHostUnregister(void* p) {
  return Call(__func__, [&] {
    CurrentContext();
    const auto found = Registered().find(reinterpret_cast<uint64_t>(p));
    Require(found != Registered().end() && !found->second.allocated, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
            "no registered range begins at this address");
    const bool mapped = HostHasMapped(found->first, found->second.bytes);
    Unregister(found);
    Require(mapped, CUDA_ERROR_INVALID_VALUE, "the range was unmapped while it was registered");
  });
}

}  // extern "C"
}  // namespace cuda_double
