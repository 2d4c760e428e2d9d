// The double's registered host memory.

#include <sys/mman.h>
#include <unistd.h>

#include "tests/doubles/driver.h"

namespace cuda_double {
namespace {

struct Registration {
  uint64_t bytes;
  const Context* context;
};
using Registrations = std::map<uint64_t, Registration>;

Registrations& Registered() { return Lasting<Registrations>(); }

// The last one that overlaps the range, or the end.
Registrations::iterator Overlapping(uint64_t address, uint64_t bytes) {
  auto found = Registered().lower_bound(address + bytes);
  if (found == Registered().begin()) return Registered().end();
  --found;
  return found->first + found->second.bytes > address ? found : Registered().end();
}

bool HostHasMapped(uint64_t address, uint64_t bytes) {
  const uint64_t into_page = address % sysconf(_SC_PAGESIZE);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return msync(reinterpret_cast<void*>(address - into_page), into_page + bytes, MS_ASYNC) == 0;
}

Registrations::iterator Unregister(Registrations::iterator registration) {
  Count("registered_bytes", -static_cast<int64_t>(registration->second.bytes));
  return Registered().erase(registration);
}

}  // namespace

bool IsRegistered(const void* data, uint64_t bytes) {
  const auto address = reinterpret_cast<uint64_t>(data);
  const auto found = Overlapping(address, bytes);
  if (found == Registered().end()) return false;
  Require(found->first <= address && address + bytes <= found->first + found->second.bytes,
          CUDA_ERROR_INVALID_VALUE, "the host range passes the edge of a registered one");
  return true;
}

void DropRegistrations(const Context& context) {
  for (auto next = Registered().begin(); next != Registered().end();)
    next = next->second.context == &context ? Unregister(next) : std::next(next);
}

extern "C" {

CUresult cuMemHostRegister(void* p, size_t bytesize, unsigned int Flags) {
  return Call(__func__, [&] {
    const Context& context = CurrentContext();
    const auto address = reinterpret_cast<uint64_t>(p);
    Require((Flags & ~(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)) == 0,
            CUDA_ERROR_INVALID_VALUE, "the double does not know these flags");
    Require(bytesize > 0 && HostHasMapped(address, bytesize), CUDA_ERROR_INVALID_VALUE,
            "the range is empty, or not mapped");
    Require(Overlapping(address, bytesize) == Registered().end(), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
            "some of the range is registered already");
    Registered()[address] = {bytesize, &context};
    Count("registered_bytes", static_cast<int64_t>(bytesize));
  });
}

CUresult cuMemHostUnregister(void* p) {
  return Call(__func__, [&] {
    CurrentContext();
    const auto found = Registered().find(reinterpret_cast<uint64_t>(p));
    Require(found != Registered().end(), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED,
            "no registered range begins at this address");
    const bool mapped = HostHasMapped(found->first, found->second.bytes);
    Unregister(found);
    Require(mapped, CUDA_ERROR_INVALID_VALUE, "the range was unmapped while it was registered");
  });
}

}  // extern "C"
}  // namespace cuda_double
