// The double's modules and launches. Whatever fatbin is loaded, the kernel is that of cpu_launch.h.

#include <cstring>
#include <set>

#include "tests/doubles/cpu_launch.h"
#include "tests/doubles/driver.h"

namespace cuda_double {
namespace {

namespace kernel = weightsync::executor::kernel;

constexpr uint32_t kFatbinMagic = 0xba55ed50;

struct Module {
  const Context* context;
};

struct LoadedKernel {
  CUmodule module;
};

// The mappings that a running kernel has touched.
struct Touched {
  static Range Translate(void* state, uint64_t address, uint64_t bytes, bool writes) {
    Touched& touched = *static_cast<Touched*>(state);
    const Access access = writes ? Access::kWrite : Access::kRead;
    const std::lock_guard lock(DriverMutex());
    if (const std::optional<Range> range = ReachOnHost(address, bytes, touched.device, access)) return *range;
    const Mapping& mapping =
        **touched.mappings.insert(Reach(address, bytes, touched.device, access, CUDA_ERROR_ILLEGAL_ADDRESS))
              .first;
    return {mapping.address, mapping.bytes, mapping.host,
            mapping.allocation != nullptr ? Range::kWeights : Range::kScratch};
  }

  int device;
  std::set<std::shared_ptr<const Mapping>> mappings;
};

Handles<CUmodule, Module>& Modules() { return Lasting<Handles<CUmodule, Module>>(); }
Handles<CUfunction, LoadedKernel>& Functions() { return Lasting<Handles<CUfunction, LoadedKernel>>(); }

void RequireLoadedHere(CUmodule module) {
  Require(&CurrentContext() ==
              Modules().Find(module, CUDA_ERROR_INVALID_HANDLE, "the module is not loaded")->context,
          CUDA_ERROR_INVALID_HANDLE, "the module is not the current context's");
}

void RunKernel(int device, uint32_t blocks, const kernel::Arguments& arguments) {
  const std::string fault = FaultOf("kernel");
  if (fault == "fail") throw Refusal{CUDA_ERROR_ILLEGAL_ADDRESS};
  if (fault == "stall") Linger("kernel", fault);
  Touched touched{device};
  static constinit std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  const Traffic traffic =
      RunOnCpu({blocks, arguments, fault == "corrupt", fault == "idle", Touched::Translate, &touched});
  Count("host_to_device_bytes", traffic.read_bytes);
  Count("device_to_host_bytes", traffic.written_bytes);
  for (const auto& mapping : touched.mappings) RequireStillMapped(*mapping);
}

}  // namespace

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return Call(__func__, [&] {
    const Context& context = CurrentContext();
    Require(image != nullptr && std::memcmp(image, &kFatbinMagic, sizeof(kFatbinMagic)) == 0,
            CUDA_ERROR_INVALID_IMAGE, "the image is not a fatbin");
    *module = Modules().Add(std::make_shared<Module>(Module{&context}));
  });
}

CUresult cuModuleUnload(CUmodule hmod) {
  return Call(__func__, [&] {
    RequireLoadedHere(hmod);
    Modules().live.erase(hmod);
    std::erase_if(Functions().live, [&](const auto& entry) { return entry.second->module == hmod; });
  });
}

CUresult cuModuleGetFunction(CUfunction* hfunc, CUmodule hmod, const char* name) {
  return Call(__func__, [&] {
    RequireLoadedHere(hmod);
    if (std::strcmp(name, kernel::kName) != 0) throw Refusal{CUDA_ERROR_NOT_FOUND};
    *hfunc = Functions().Add(std::make_shared<LoadedKernel>(LoadedKernel{hmod}));
  });
}

CUresult cuLaunchKernel(CUfunction f, unsigned int gridDimX, unsigned int gridDimY, unsigned int gridDimZ,
                        unsigned int blockDimX, unsigned int blockDimY, unsigned int blockDimZ,
                        unsigned int sharedMemBytes, CUstream hStream, void** kernelParams, void** extra) {
  return Call(__func__, [&] {
    RequireLoadedHere(Functions().Find(f, CUDA_ERROR_INVALID_HANDLE, "there is no such function")->module);
    Require(gridDimX > 0 && gridDimX <= INT32_MAX && gridDimY == 1 && gridDimZ == 1, CUDA_ERROR_INVALID_VALUE,
            "the grid is empty, or too large");
    Require(blockDimX == kernel::kThreads && blockDimY == 1 && blockDimZ == 1 && sharedMemBytes == 0,
            CUDA_ERROR_INVALID_VALUE, "the block is not the one that the kernel was written for");
    Require(kernelParams != nullptr && extra == nullptr, CUDA_ERROR_INVALID_VALUE, "there are no parameters");
    const auto arguments = *static_cast<const kernel::Arguments*>(kernelParams[0]);
    EnqueueHere(hStream, kernel::kName,
                [=, device = CurrentContext().device] { RunKernel(device, gridDimX, arguments); });
    Count("launches", 1);
  });
}

}  // extern "C"
}  // namespace cuda_double
