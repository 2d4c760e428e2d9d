#include "agent/executor/cuda/gpu_executor.h"

#include "agent/executor/cuda/batch.h"
#include "agent/executor/cuda/driver.h"
#include "agent/executor/cuda/memory_map.h"

namespace weightsync::executor {
namespace {

constexpr int64_t kTableBytes = Batch::kRankTable.bytes();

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

  Memory Import(int descriptor, int64_t bytes) override {
    const Context::Scope scope(*context_);
    return memories_.Import(descriptor, bytes);
  }

  void Forget(const Memory& memory) override { memories_.Forget(memory); }

  const std::string& unpinned() const override { return memories_.unpinned(); }

 private:
  Batch::Addresses AddressesOf(const Task& task, const Memory& list) {
    Batch::Addresses addresses;
    if (list::HasData(task.op)) addresses.data = memories_.Reach(*task.memory, task.data);
    if ((list::Lists(task.op) || list::Patches(task.op)) && task.count > 0) {
      addresses.positions = memories_.Reach(list, task.positions);
      addresses.values = memories_.Reach(list, task.values);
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
      cu_.cuMemcpyDtoHAsync(table_, device_table_, plan.returned_bytes, stream_);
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
  MemoryMap memories_{context_};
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
