#include "agent/executor/cuda/memory_map.h"

#include <mutex>

namespace weightsync::executor {
namespace {

// The driver registers a range once in a process, and drops it with the context that did so. So the executors
// of several GPUs share one registration, which keeps that context alive. A registration that other code made
// could end at any time, so it counts as a failure.
std::shared_ptr<const Cleanup> Register(const std::shared_ptr<const Context>& context, const Memory& memory) {
  static constinit std::mutex mutex;
  // Never destroyed: threads may outlive main.
  static auto& registered = *new std::map<const std::byte*, std::weak_ptr<const Cleanup>>;
  const std::lock_guard lock(mutex);
  std::erase_if(registered, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const Cleanup>& known = registered[memory.data];
  if (std::shared_ptr<const Cleanup> shared = known.lock()) return shared;

  const Driver& cu = context->driver();
  auto cleanup = std::make_shared<Cleanup>(context);
  cu.cuMemHostRegister(memory.data, memory.bytes,
                       CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP |
                           (memory.writable ? 0 : CU_MEMHOSTREGISTER_READ_ONLY));
  cleanup->Add(cu.cuMemHostUnregister, memory.data);
  known = cleanup;
  return cleanup;
}

}  // namespace

uint64_t MemoryMap::Reach(const Memory& memory, const void* place) {
  auto found = mapped_.find(memory.data);
  if (found == mapped_.end()) {
    if (memory.on_device) throw Failure("the device window is on another GPU than the shard.");
    found = mapped_.emplace(memory.data, Pin(memory)).first;
  }
  const CUdeviceptr start = found->second.address;
  return start == 0 ? 0 : start + (static_cast<const std::byte*>(place) - memory.data);
}

MemoryMap::Mapped MemoryMap::Pin(const Memory& memory) {
  try {
    Mapped mapped{.hold = Register(context_, memory)};
    context_->driver().cuMemHostGetDevicePointer(&mapped.address, memory.data, 0);
    return mapped;
  } catch (const Failure& failure) {
    unpinned_ = failure.what();
    return {};
  }
}

Memory MemoryMap::Import(int descriptor, int64_t bytes) {
  const Driver& cu = context_->driver();
  const auto cleanup = std::make_shared<Cleanup>(context_);
  CUmemGenericAllocationHandle handle = 0;
  // The descriptor is passed in the pointer itself. NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* const shared = reinterpret_cast<void*>(static_cast<uintptr_t>(descriptor));
  cu.cuMemImportFromShareableHandle(&handle, shared, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  cleanup->Add(cu.cuMemRelease, handle);
  CUdeviceptr address = 0;
  cu.cuMemAddressReserve(&address, bytes, 0, 0, 0);
  cleanup->Add(cu.cuMemAddressFree, address, bytes);
  cu.cuMemMap(address, bytes, 0, handle, 0);
  cleanup->Add(cu.cuMemUnmap, address, bytes);
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = context_->device();
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  cu.cuMemSetAccess(address, bytes, &access, 1);

  auto* const data = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  mapped_[data] = {address, cleanup};
  return {.data = data, .bytes = bytes, .writable = true, .on_device = true};
}

}  // namespace weightsync::executor
