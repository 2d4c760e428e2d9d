#include "agent/executor/cuda/gpu_executor.h"

#include <map>
#include <mutex>

#include "agent/executor/cuda/batch.h"
#include "agent/executor/cuda/driver.h"

namespace weightsync::executor {
namespace {

constexpr int64_t kTableBytes = Batch::kRankTable.bytes();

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

class CudaExecutor final : public GpuExecutor {
 public:
  CudaExecutor(const DriverLookup& driver, int ordinal)
      : context_(std::make_shared<Context>(driver, ordinal)) {
    const Context::Scope scope(*context_);
    CUmodule module = nullptr;
    cu_.cuModuleLoadData(&module, kernel::Fatbin());
    cleanup_.Add(cu_.cuModuleUnload, module);
    cu_.cuModuleGetFunction(&kernel_, module, kernel::kName);

    // A blocking stream would also wait for whatever the framework queues later on its default stream.
    cu_.cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING);
    cleanup_.Add(cu_.cuStreamDestroy, stream_);
    cu_.cuEventCreate(&event_, CU_EVENT_DISABLE_TIMING);
    cleanup_.Add(cu_.cuEventDestroy, event_);

    cu_.cuMemAlloc(&device_table_, kTableBytes);
    cleanup_.Add(cu_.cuMemFree, device_table_);
    cu_.cuMemHostAlloc(&table_, kTableBytes + Batch::kBounceBytes, CU_MEMHOSTALLOC_DEVICEMAP);
    cleanup_.Add(cu_.cuMemFreeHost, table_);
    CUdeviceptr mapped = 0;
    cu_.cuMemHostGetDevicePointer(&mapped, table_, 0);
    auto* const table = static_cast<std::byte*>(table_);
    batch_ = std::make_unique<Batch>(Batch::kRankTable, table, device_table_, table + kTableBytes,
                                     mapped + kTableBytes);
  }

  void Follow(void* stream) override {
    const Context::Scope scope(*context_);
    cu_.cuEventRecord(event_, static_cast<CUstream>(stream));
    cu_.cuStreamWaitEvent(stream_, event_, CU_EVENT_WAIT_DEFAULT);
  }

  void Run(std::span<Task> tasks, const Memory& list) override {
    const Context::Scope scope(*context_);
    while (!tasks.empty()) {
      batch_->Clear();
      size_t taken = 0;
      while (taken < tasks.size() && batch_->Add(tasks[taken], AddressesOf(tasks[taken], list))) ++taken;
      if (taken == 0) throw Failure("a step is too large for the GPU's executor.");
      Submit(batch_->WriteTable());
      batch_->ReadResults();
      tasks = tasks.subspan(taken);
    }
  }

  void Measure(std::span<const Blocks> boxes) override {
    const Context::Scope scope(*context_);
    while (!boxes.empty()) Submit(batch_->WriteMeasures(boxes));
  }

  Memory Import(int descriptor, int64_t bytes) override {
    const Context::Scope scope(*context_);
    const auto cleanup = std::make_shared<Cleanup>(context_);
    CUmemGenericAllocationHandle handle = 0;
    // The descriptor is passed in the pointer itself. NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* const shared = reinterpret_cast<void*>(static_cast<uintptr_t>(descriptor));
    cu_.cuMemImportFromShareableHandle(&handle, shared, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    cleanup->Add(cu_.cuMemRelease, handle);
    CUdeviceptr address = 0;
    cu_.cuMemAddressReserve(&address, bytes, 0, 0, 0);
    cleanup->Add(cu_.cuMemAddressFree, address, bytes);
    cu_.cuMemMap(address, bytes, 0, handle, 0);
    cleanup->Add(cu_.cuMemUnmap, address, bytes);
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, context_->device()},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    cu_.cuMemSetAccess(address, bytes, &access, 1);

    auto* const data = reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
    mapped_[data] = {address, cleanup};
    return {.data = data, .bytes = bytes, .writable = true, .on_device = true};
  }

  void Forget(const Memory& memory) override { mapped_.erase(memory.data); }

  const std::string& unpinned() const override { return unpinned_; }

 private:
  struct Mapped {
    CUdeviceptr address = 0;
    std::shared_ptr<const Cleanup> hold;
  };

  Mapped Pin(const Memory& memory) {
    try {
      Mapped mapped{.hold = Register(context_, memory)};
      cu_.cuMemHostGetDevicePointer(&mapped.address, memory.data, 0);
      return mapped;
    } catch (const Failure& failure) {
      unpinned_ = failure.what();
      return {};
    }
  }

  // The device's address of `place`, which is in `memory`. Host memory is pinned the first time, and if that
  // fails, the address is 0.
  uint64_t Reach(const Memory& memory, const void* place) {
    auto found = mapped_.find(memory.data);
    if (found == mapped_.end()) {
      if (memory.on_device) throw Failure("the device window is on another GPU than the shard.");
      found = mapped_.emplace(memory.data, Pin(memory)).first;
    }
    const CUdeviceptr start = found->second.address;
    return start == 0 ? 0 : start + (static_cast<const std::byte*>(place) - memory.data);
  }

  Batch::Addresses AddressesOf(const Task& task, const Memory& list) {
    Batch::Addresses addresses;
    if (list::HasData(task.op)) addresses.data = Reach(*task.memory, task.data);
    if ((list::Lists(task.op) || list::Patches(task.op)) && task.count > 0) {
      addresses.positions = Reach(list, task.positions);
      addresses.values = Reach(list, task.values);
    }
    return addresses;
  }

  void Submit(const Batch::Plan& plan) {
    try {
      cu_.cuMemcpyHtoDAsync(device_table_, table_, plan.bytes, stream_);
      for (Batch::Launch launch : plan.launches) {
        void* parameters[] = {&launch.arguments};
        cu_.cuLaunchKernel(kernel_, launch.blocks, 1, 1, kernel::kThreads, 1, 1, 0, stream_, parameters,
                           nullptr);
      }
      if (plan.returned_bytes > 0) cu_.cuMemcpyDtoHAsync(table_, device_table_, plan.returned_bytes, stream_);
    } catch (const Failure&) {
      // What was queued before the failure still uses the caller's memory.
      cu_.cuStreamSynchronize.Try(stream_);
      throw;
    }
    cu_.cuStreamSynchronize(stream_);
  }

  const std::shared_ptr<const Context> context_;
  const Driver& cu_ = context_->driver();
  Cleanup cleanup_{context_};
  std::map<const std::byte*, Mapped> mapped_;
  std::string unpinned_;
  CUfunction kernel_ = nullptr;
  CUstream stream_ = nullptr;
  CUevent event_ = nullptr;
  CUdeviceptr device_table_ = 0;
  void* table_ = nullptr;  // The bounce buffer follows it.
  std::unique_ptr<Batch> batch_;
};

}  // namespace

std::unique_ptr<GpuExecutor> CreateGpuExecutor(const DriverLookup& driver, int ordinal) {
  return std::make_unique<CudaExecutor>(driver, ordinal);
}

}  // namespace weightsync::executor
