// The double's device memory. An allocation of the virtual memory API is a memfd. A device pointer lies in
// addresses that the host cannot touch, and each mapping has a twin elsewhere through which the double does.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "tests/doubles/cuda_double.h"
#include "tests/doubles/driver.h"

namespace cuda_double {

// It follows the allocation's bytes in the file, for an importer to read.
struct Label {
  static constexpr uint64_t kMagic = 0x656c62756f646d76;

  uint64_t magic = kMagic;
  uint64_t bytes = 0;
  int64_t device = 0;
};

struct Allocation {
  ~Allocation() {
    if (file >= 0) close(file);
    Count("allocated_bytes", -counted);
  }

  int file = -1;
  Label label;
  bool exportable = false;
  int64_t counted = 0;
};

namespace {

struct Reservation {
  uint64_t bytes;
  void* guarded;  // With room on both sides, so that a step over its edge never lands in a neighbour.
};

struct AddressSpace {
  Handles<CUmemGenericAllocationHandle, Allocation> allocations;
  std::map<uint64_t, Reservation> reservations;
  std::map<uint64_t, std::shared_ptr<Mapping>> mappings;
};

constexpr uint64_t kGuardBytes = 3 * kGranularity;

AddressSpace& Space() { return Lasting<AddressSpace>(); }

std::shared_ptr<Allocation> AllocationOf(CUmemGenericAllocationHandle handle) {
  return Space().allocations.Find(handle, CUDA_ERROR_INVALID_VALUE, "there is no such allocation");
}

std::shared_ptr<Mapping> MappingAt(uint64_t address) {
  auto next = Space().mappings.upper_bound(address);
  if (next == Space().mappings.begin()) return nullptr;
  const std::shared_ptr<Mapping>& mapping = (--next)->second;
  return address - mapping->address < mapping->bytes ? mapping : nullptr;
}

Mapping& WholeMapping(uint64_t address, uint64_t bytes) {
  const std::shared_ptr<Mapping> mapping = MappingAt(address);
  Require(mapping != nullptr && mapping->address == address && mapping->bytes == bytes,
          CUDA_ERROR_INVALID_VALUE, "the range is not one whole mapping");
  return *mapping;
}

bool AnyMapped(uint64_t address, uint64_t bytes) {
  const auto next = Space().mappings.lower_bound(address);
  return MappingAt(address) != nullptr || (next != Space().mappings.end() && next->first < address + bytes);
}

void RequireGranular(uint64_t bytes) {
  Require(bytes > 0 && bytes % kGranularity == 0, CUDA_ERROR_INVALID_VALUE,
          "the size is not a multiple of the granularity");
}

int DeviceAt(const CUmemLocation& location) {
  Require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_INVALID_VALUE,
          "the location is not a device");
  return ContextOf(location.id).device;
}

int DeviceFor(const CUmemAllocationProp& properties) {
  Require(properties.type == CU_MEM_ALLOCATION_TYPE_PINNED, CUDA_ERROR_INVALID_VALUE,
          "the type is not pinned");
  return DeviceAt(properties.location);
}

void RequireDescriptorType(CUmemAllocationHandleType type) {
  Require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_SUPPORTED,
          "the handle type is not a file descriptor");
}

uint64_t Reserve(uint64_t bytes) {
  void* const guarded =
      mmap(nullptr, bytes + kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (guarded == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  const uint64_t address = (reinterpret_cast<uint64_t>(guarded) / kGranularity + 2) * kGranularity;
  Space().reservations[address] = {bytes, guarded};
  return address;
}

void Unreserve(uint64_t address) {
  const Reservation reservation = Space().reservations.extract(address).mapped();
  munmap(reservation.guarded, reservation.bytes + kGuardBytes);
}

// New memory is not zero. Soiling only some of it leaves the other pages unused.
bool Soil(int file, uint64_t bytes) {
  const std::string dirt(16 << 10, '\xa5');
  for (uint64_t offset = 0; offset < bytes; offset += kGranularity) {
    if (pwrite(file, dirt.data(), dirt.size(), static_cast<off_t>(offset)) < 0) return false;
  }
  return true;
}

}  // namespace

Mapping::~Mapping() { munmap(host, bytes); }

std::shared_ptr<const Mapping> Reach(uint64_t address, uint64_t bytes, int device, Access access,
                                     int result) {
  const std::shared_ptr<Mapping> mapping = MappingAt(address);
  Require(mapping != nullptr, result, "the device address is not mapped");
  Require(bytes <= mapping->address + mapping->bytes - address, result,
          "the range passes the end of its mapping");
  const auto granted = mapping->access.find(device);
  const int needed =
      access == Access::kWrite ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ;
  Require(granted != mapping->access.end() && (granted->second & needed) == needed, result,
          "cuMemSetAccess has not given the device this access");
  return mapping;
}

void RequireStillMapped(const Mapping& mapping) {
  Require(mapping.mapped, CUDA_ERROR_ILLEGAL_ADDRESS, "device memory was unmapped while queued work used it");
}

extern "C" {

void* cuda_double_host_address(uint64_t device_pointer) {
  const std::lock_guard lock(DriverMutex());
  const std::shared_ptr<Mapping> mapping = MappingAt(device_pointer);
  return mapping != nullptr && !mapping->access.empty() ? mapping->HostAddress(device_pointer) : nullptr;
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  return Call(__func__, [&] {
    const int device = CurrentContext().device;
    Require(bytesize > 0, CUDA_ERROR_INVALID_VALUE, "the size is 0");
    void* const host = mmap(nullptr, bytesize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (host == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    std::memset(host, 0xa5, std::min<size_t>(bytesize, 16 << 10));
    *dptr = Reserve(bytesize);
    Space().mappings[*dptr].reset(new Mapping{nullptr,
                                              device,
                                              *dptr,
                                              bytesize,
                                              static_cast<std::byte*>(host),
                                              {{device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}}});
    Count("allocated_bytes", static_cast<int64_t>(bytesize));
  });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  return Call(__func__, [&] {
    CurrentContext();
    const std::shared_ptr<Mapping> mapping = MappingAt(dptr);
    Require(mapping != nullptr && mapping->address == dptr && mapping->allocation == nullptr,
            CUDA_ERROR_INVALID_VALUE, "cuMemAlloc did not give this address");
    mapping->mapped = false;
    Space().mappings.erase(dptr);
    Unreserve(dptr);
    Count("allocated_bytes", -static_cast<int64_t>(mapping->bytes));
  });
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* prop,
                                       CUmemAllocationGranularity_flags /*option*/) {
  return Call(__func__, [&] {
    DeviceFor(*prop);
    *granularity = kGranularity;
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* prop,
                     unsigned long long flags) {
  return Call(__func__, [&] {
    Require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    RequireGranular(size);
    const auto allocation = std::make_shared<Allocation>();
    allocation->label = {.bytes = size, .device = DeviceFor(*prop)};
    allocation->exportable = prop->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE;
    if (allocation->exportable) RequireDescriptorType(prop->requestedHandleTypes);
    allocation->file = memfd_create("cuda-double", MFD_CLOEXEC);
    if (pwrite(allocation->file, &allocation->label, sizeof(Label), static_cast<off_t>(size)) < 0 ||
        !Soil(allocation->file, size)) {
      throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    }
    allocation->counted = static_cast<int64_t>(size);
    Count("allocated_bytes", allocation->counted);
    *handle = Space().allocations.Add(allocation);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return Call(__func__, [&] {
    AllocationOf(handle);
    Space().allocations.live.erase(handle);
  });
}

CUresult cuMemExportToShareableHandle(void* shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType, unsigned long long flags) {
  return Call(__func__, [&] {
    Require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    RequireDescriptorType(handleType);
    const std::shared_ptr<Allocation> allocation = AllocationOf(handle);
    Require(allocation->exportable, CUDA_ERROR_INVALID_VALUE, "cuMemCreate did not ask for this handle type");
    const int file = fcntl(allocation->file, F_DUPFD_CLOEXEC, 0);
    if (file < 0) throw Refusal{CUDA_ERROR_OPERATING_SYSTEM};
    *static_cast<int*>(shareableHandle) = file;
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* osHandle,
                                        CUmemAllocationHandleType shHandleType) {
  return Call(__func__, [&] {
    RequireDescriptorType(shHandleType);
    const auto allocation = std::make_shared<Allocation>();
    allocation->file = fcntl(static_cast<int>(reinterpret_cast<uintptr_t>(osHandle)), F_DUPFD_CLOEXEC, 0);
    const off_t label_at = lseek(allocation->file, 0, SEEK_END) - off_t{sizeof(Label)};
    Require(pread(allocation->file, &allocation->label, sizeof(Label), label_at) == sizeof(Label) &&
                allocation->label.magic == Label::kMagic,
            CUDA_ERROR_INVALID_VALUE, "the descriptor is not an exported allocation");
    if (!Sees(static_cast<int>(allocation->label.device))) throw Refusal{CUDA_ERROR_INVALID_DEVICE};
    *handle = Space().allocations.Add(allocation);
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, size_t size, size_t alignment, CUdeviceptr /*addr*/,
                             unsigned long long flags) {
  return Call(__func__, [&] {
    Require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    Require((alignment & (alignment - 1)) == 0 && alignment <= kGranularity, CUDA_ERROR_INVALID_VALUE,
            "the alignment is not a power of two up to the granularity");
    RequireGranular(size);
    *ptr = Reserve(size);
  });
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
  return Call(__func__, [&] {
    const auto found = Space().reservations.find(ptr);
    Require(found != Space().reservations.end() && found->second.bytes == size, CUDA_ERROR_INVALID_VALUE,
            "the range is not one whole reservation");
    Require(!AnyMapped(ptr, size), CUDA_ERROR_INVALID_VALUE, "the range is still mapped");
    Unreserve(ptr);
  });
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  return Call(__func__, [&] {
    Require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    RequireGranular(size);
    const std::shared_ptr<Allocation> allocation = AllocationOf(handle);
    Require(offset == 0 && size == allocation->label.bytes, CUDA_ERROR_NOT_SUPPORTED,
            "only a whole allocation can be mapped");
    auto reserved = Space().reservations.upper_bound(ptr);
    const bool follows_one = reserved != Space().reservations.begin();
    if (follows_one) --reserved;
    Require(follows_one && ptr % kGranularity == 0 && ptr + size <= reserved->first + reserved->second.bytes,
            CUDA_ERROR_INVALID_VALUE, "the range is not reserved, or not aligned");
    Require(!AnyMapped(ptr, size), CUDA_ERROR_INVALID_VALUE, "the range is mapped already");
    void* const host = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, allocation->file, 0);
    if (host == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    Space().mappings[ptr].reset(new Mapping{allocation, static_cast<int>(allocation->label.device), ptr, size,
                                            static_cast<std::byte*>(host)});
    Count("mapped_bytes", static_cast<int64_t>(size));
  });
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
  return Call(__func__, [&] {
    WholeMapping(ptr, size).mapped = false;
    Space().mappings.erase(ptr);
    Count("mapped_bytes", -static_cast<int64_t>(size));
  });
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc* desc, size_t count) {
  return Call(__func__, [&] {
    Mapping& mapping = WholeMapping(ptr, size);
    Require(count > 0, CUDA_ERROR_INVALID_VALUE, "there is no access to set");
    for (size_t i = 0; i < count; ++i) {
      const int device = DeviceAt(desc[i].location);
      Require(device == mapping.device || FaultOf("peer-access") != "none", CUDA_ERROR_INVALID_DEVICE,
              "the device cannot reach its peer");
      mapping.access[device] = desc[i].flags;
      if (desc[i].flags == CU_MEM_ACCESS_FLAGS_PROT_NONE) mapping.access.erase(device);
    }
  });
}

}  // extern "C"
}  // namespace cuda_double
