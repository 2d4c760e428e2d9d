#include "agent/device/cuda_device.h"

#include "absl/strings/escaping.h"
#include "common/text.h"

namespace weightsync {
namespace {

std::string CudaVersionText(int version) { return absl::StrCat(version / 1000, ".", version % 1000 / 10); }

absl::StatusOr<DeviceInfo> InfoOf(const Driver& driver, CUdevice handle) {
  CUuuid uuid{};
  char name[256] = {};
  int major = 0;
  int minor = 0;
  RETURN_IF_ERROR(driver.Try(driver.cuDeviceGetUuid_v2, &uuid, handle));
  RETURN_IF_ERROR(driver.Try(driver.cuDeviceGetName, name, static_cast<int>(sizeof(name)) - 1, handle));
  RETURN_IF_ERROR(
      driver.Try(driver.cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle));
  RETURN_IF_ERROR(
      driver.Try(driver.cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle));
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (int dash : {20, 16, 12, 8}) text.insert(dash, "-");
  return DeviceInfo{"GPU-" + text, name, 10 * major + minor};
}

// Under MPS, a GPU in exclusive-process mode serves many processes, so only trying tells.
absl::StatusOr<CUcontext> RetainContext(const Driver& driver, CUdevice handle, const std::string& uuid) {
  CUcontext context = nullptr;
  const absl::Status retained = driver.Try(driver.cuDevicePrimaryCtxRetain, &context, handle);
  if (retained.ok()) return context;
  int mode = CU_COMPUTEMODE_DEFAULT;
  driver.Try(driver.cuDeviceGetAttribute, &mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, handle).IgnoreError();
  if (mode == CU_COMPUTEMODE_DEFAULT) return retained;
  return Unavailable(uuid,
                     " is in a compute mode that allows no second process without MPS: ", retained.message());
}

}  // namespace

std::string BuiltWithCuda() { return CudaVersionText(CUDA_VERSION); }

bool DriverIsBroken() { return Driver::Get().broken; }

absl::StatusOr<std::string> DriverVersion() {
  const Driver& driver = Driver::Get();
  RETURN_IF_ERROR(driver.status);
  int version = 0;
  RETURN_IF_ERROR(driver.Try(driver.cuDriverGetVersion, &version));
  return CudaVersionText(version);
}

absl::StatusOr<std::vector<DeviceInfo>> ListDevices() {
  const Driver& driver = Driver::Get();
  RETURN_IF_ERROR(driver.status);
  int count = 0;
  RETURN_IF_ERROR(driver.Try(driver.cuDeviceGetCount, &count));
  std::vector<DeviceInfo> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice handle = 0;
    RETURN_IF_ERROR(driver.Try(driver.cuDeviceGet, &handle, ordinal));
    absl::StatusOr<DeviceInfo> info = InfoOf(driver, handle);
    if (!info.ok()) return info.status();
    devices.push_back(*std::move(info));
  }
  return devices;
}

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const std::string& uuid, int64_t limit) {
  const absl::StatusOr<std::vector<DeviceInfo>> devices = ListDevices();
  if (!devices.ok()) return devices.status();
  const auto found = std::ranges::find(*devices, uuid, &DeviceInfo::uuid);
  if (found == devices->end()) {
    return Unavailable("the agent sees ", Counted(std::ssize(*devices), "GPU"), ", and ", uuid,
                       " is not among them.");
  }
  const Driver& driver = Driver::Get();
  CUdevice handle = 0;
  RETURN_IF_ERROR(driver.Try(driver.cuDeviceGet, &handle, static_cast<int>(found - devices->begin())));
  int has_vmm = 0;
  RETURN_IF_ERROR(driver.Try(driver.cuDeviceGetAttribute, &has_vmm,
                             CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, handle));
  if (has_vmm == 0) return Unavailable(uuid, " does not support CUDA's virtual memory management.");
  const absl::StatusOr<CUcontext> context = RetainContext(driver, handle, uuid);
  if (!context.ok()) return context.status();
  return std::make_shared<CudaDevice>(*found, handle, *context, limit);
}

CudaDevice::~CudaDevice() {
  if (module_ != nullptr) Try(driver_.cuModuleUnload, module_).IgnoreError();
  driver_.cuCtxSetCurrent(nullptr);
  driver_.cuDevicePrimaryCtxRelease(handle_);
}

absl::Status CudaDevice::status() const {
  absl::ReaderMutexLock lock(&mutex_);
  return status_;
}

void CudaDevice::Fail(const absl::Status& cause) {
  if (cause.ok()) return;
  absl::MutexLock lock(&mutex_);
  status_.Update(Unavailable("on ", info_.uuid, ", ", cause.message()));
}

int64_t CudaDevice::Held(DeviceTag tag) const {
  absl::ReaderMutexLock lock(&mutex_);
  return held_[static_cast<int>(tag)];
}

absl::StatusOr<std::shared_ptr<const void>> CudaDevice::Grant(DeviceTag tag, int64_t bytes) {
  absl::MutexLock lock(&mutex_);
  int64_t total = 0;
  for (int64_t held : held_) total += held;
  if (total + bytes > limit_) {
    return BudgetError("the agent holds ", HumanBytes(total), " on ", info_.uuid, ", and ", HumanBytes(bytes),
                       " more would pass its --device-memory-limit of ", HumanBytes(limit_), ".");
  }
  held_[static_cast<int>(tag)] += bytes;
  return std::shared_ptr<const void>(this, [this, tag, bytes](const void*) {
    absl::MutexLock release(&mutex_);
    held_[static_cast<int>(tag)] -= bytes;
  });
}

// Looking a kernel up also loads it. Left until its first launch, that could wait for a running NCCL kernel.
absl::Status CudaDevice::Load(const void* image, const std::vector<const char*>& kernels) {
  if (const absl::Status loaded = Try(driver_.cuModuleLoadData, &module_, image); !loaded.ok()) {
    module_ = nullptr;
    return Unavailable("kernels for sm_80 and newer, built with CUDA ", BuiltWithCuda(),
                       ", do not load on sm_", info_.capability, " with a driver for CUDA ",
                       DriverVersion().value_or("?"), ": ", loaded.message());
  }
  for (const char* name : kernels)
    RETURN_IF_ERROR(Try(driver_.cuModuleGetFunction, &kernels_.emplace_back(), module_, name));
  return absl::OkStatus();
}

}  // namespace weightsync
