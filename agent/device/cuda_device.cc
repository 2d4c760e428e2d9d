// Device, DeviceMemory and Stream on the CUDA driver.

#include <array>
#include <atomic>
#include <numeric>
#include <set>

#include "absl/strings/escaping.h"
#include "absl/synchronization/mutex.h"
#include "agent/device/device.h"
#include "agent/device/driver.h"
#include "common/text.h"

namespace weightsync::device {
namespace {

// The agent's own work takes milliseconds, but it waits its turn behind an engine's kernels.
constexpr std::chrono::seconds kStreamTimeout(60);

absl::StatusOr<int> AttributeOf(CUdevice handle, CUdevice_attribute attribute) {
  int value = 0;
  RETURN_IF_ERROR(Driver::Get().Try(Driver::Get().cuDeviceGetAttribute, &value, attribute, handle));
  return value;
}

// Uses the device's primary context, which is the one that NCCL's runtime finds.
class CudaDevice final : public Device, public std::enable_shared_from_this<CudaDevice> {
 public:
  // Takes over one reference to `context`.
  CudaDevice(DeviceInfo info, CUdevice handle, CUcontext context, int64_t limit)
      : info_(std::move(info)), handle_(handle), context_(context), limit_(limit) {}

  ~CudaDevice() override {
    if (module_ != nullptr) Try(driver_.cuModuleUnload, module_).IgnoreError();
    driver_.cuCtxSetCurrent(nullptr);
    driver_.cuDevicePrimaryCtxRelease(handle_);
  }

  static const CudaDevice& Of(const Device& device) { return static_cast<const CudaDevice&>(device); }

  const DeviceInfo& info() const override { return info_; }
  int64_t limit() const override { return limit_; }
  int64_t pinned() const override { return pinned_; }

  absl::Status status() const override {
    absl::ReaderMutexLock lock(&mutex_);
    return status_;
  }

  int64_t Held(DeviceTag tag) const override {
    absl::ReaderMutexLock lock(&mutex_);
    return held_[static_cast<int>(tag)];
  }

  // Looking a kernel up also loads it. At its first launch, that could wait for a running NCCL
  // kernel.
  absl::Status Load(const void* image, const char* kernel) override {
    if (const absl::Status loaded = Try(driver_.cuModuleLoadData, &module_, image); !loaded.ok()) {
      module_ = nullptr;
      return Unavailable("kernels for sm_80 and newer, built with CUDA ", BuiltWithCuda(),
                         ", do not load on sm_", info_.capability, " with a driver for CUDA ",
                         DriverVersion().value_or("?"), ": ", loaded.message());
    }
    return Try(driver_.cuModuleGetFunction, &kernel_, module_, kernel);
  }

  absl::StatusOr<std::shared_ptr<const void>> Pin(std::byte* data, int64_t bytes) override {
    RETURN_IF_ERROR(Try(driver_.cuMemHostRegister, data, bytes, CU_MEMHOSTREGISTER_PORTABLE));
    pinned_ += bytes;
    return std::shared_ptr<const void>(data, [self = shared_from_this(), bytes](std::byte* pinned) {
      self->Try(self->driver_.cuMemHostUnregister, pinned).IgnoreError();
      self->pinned_ -= bytes;
    });
  }

  absl::StatusOr<std::shared_ptr<DeviceMemory>> Allocate(DeviceTag tag, int64_t bytes) override;
  absl::StatusOr<std::shared_ptr<DeviceMemory>> Import(int descriptor, int64_t bytes) override;
  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override;

 private:
  class CudaMemory;
  class CudaStream;

  // Calls the driver with this device's context current.
  template <typename Signature, typename... Arguments>
  absl::Status Try(const Function<Signature>& function, Arguments... arguments) const {
    RETURN_IF_ERROR(driver_.Try(driver_.cuCtxSetCurrent, context_));
    return driver_.Try(function, arguments...);
  }

  // Records the first failure. An OK `cause` is ignored.
  void Fail(const absl::Status& cause) {
    if (cause.ok()) return;
    absl::MutexLock lock(&mutex_);
    status_.Update(Unavailable("on ", info_.uuid, ", ", cause.message()));
  }

  // The bytes count against the limit until the result is dropped.
  absl::StatusOr<std::shared_ptr<const void>> Grant(DeviceTag tag, int64_t bytes) {
    absl::MutexLock lock(&mutex_);
    const int64_t total = std::reduce(std::begin(held_), std::end(held_));
    if (total + bytes > limit_) {
      return BudgetError("the agent holds ", HumanBytes(total), " on ", info_.uuid, ", and ",
                         HumanBytes(bytes), " more would pass its --device-memory-limit of ",
                         HumanBytes(limit_), ".");
    }
    held_[static_cast<int>(tag)] += bytes;
    return std::shared_ptr<const void>(this, [this, tag, bytes](const void*) {
      absl::MutexLock release(&mutex_);
      held_[static_cast<int>(tag)] -= bytes;
    });
  }

  const Driver& driver_ = Driver::Get();
  const DeviceInfo info_;
  const CUdevice handle_;
  CUcontext context_;
  const int64_t limit_;
  CUmodule module_ = nullptr;
  CUfunction kernel_ = nullptr;
  std::atomic<int64_t> pinned_ = 0;
  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  int64_t held_[std::size(kDeviceTags)] ABSL_GUARDED_BY(mutex_) = {};
};

// It comes from CUDA's virtual memory API, because no other can export memory as a descriptor.
class CudaDevice::CudaMemory final : public DeviceMemory {
 public:
  CudaMemory(std::shared_ptr<CudaDevice> device, std::shared_ptr<const void> grant,
             CUmemGenericAllocationHandle handle, size_t bytes)
      : device_(std::move(device)), grant_(std::move(grant)), handle_(handle), bytes_(bytes) {}

  ~CudaMemory() override {
    if (mapped_) device_->Try(driver_.cuMemUnmap, address_, bytes_).IgnoreError();
    if (address_ != 0) device_->Try(driver_.cuMemAddressFree, address_, bytes_).IgnoreError();
    device_->Try(driver_.cuMemRelease, handle_).IgnoreError();
  }

  absl::Status Map() {
    CUdeviceptr address = 0;
    RETURN_IF_ERROR(device_->Try(driver_.cuMemAddressReserve, &address, bytes_, 0, 0, 0));
    address_ = address;
    RETURN_IF_ERROR(device_->Try(driver_.cuMemMap, address_, bytes_, 0, handle_, 0));
    mapped_ = true;
    return Allow(device_->handle_);
  }

  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  std::byte* data() const override { return reinterpret_cast<std::byte*>(address_); }
  int64_t bytes() const override { return static_cast<int64_t>(bytes_); }
  const Device& device() const override { return *device_; }

  absl::StatusOr<Descriptor> Export() const override {
    int descriptor = -1;
    RETURN_IF_ERROR(device_->Try(driver_.cuMemExportToShareableHandle, &descriptor, handle_,
                                 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    return Descriptor(descriptor);
  }

  void ShareWith(const Device& peer) override {
    const CUdevice other = Of(peer).handle_;
    absl::MutexLock lock(&mutex_);
    int linked = 0;
    if (other != device_->handle_ && tried_.insert(other).second &&
        driver_.cuDeviceCanAccessPeer(&linked, other, device_->handle_) == CUDA_SUCCESS && linked != 0) {
      Allow(other).IgnoreError();
    }
  }

 private:
  absl::Status Allow(CUdevice user) const {
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, user}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return device_->Try(driver_.cuMemSetAccess, address_, bytes_, &access, 1);
  }

  const Driver& driver_ = Driver::Get();
  const std::shared_ptr<CudaDevice> device_;
  const std::shared_ptr<const void> grant_;
  const CUmemGenericAllocationHandle handle_;
  const size_t bytes_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
  absl::Mutex mutex_;
  std::set<CUdevice> tried_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::shared_ptr<DeviceMemory>> CudaDevice::Allocate(DeviceTag tag, int64_t bytes) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, handle_};
  if (tag == DeviceTag::kWindow) {
    if (AttributeOf(handle_, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED).value_or(0) ==
        0)
      return Unavailable(info_.uuid, " cannot share its memory by file descriptors.");
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
  size_t unit = 0;
  RETURN_IF_ERROR(
      Try(driver_.cuMemGetAllocationGranularity, &unit, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
  const size_t size = (bytes + unit - 1) / unit * unit;
  ASSIGN_OR_RETURN(std::shared_ptr<const void> grant, Grant(tag, static_cast<int64_t>(size)));

  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(Try(driver_.cuMemCreate, &handle, size, &properties, 0));
  auto memory = std::make_shared<CudaMemory>(shared_from_this(), std::move(grant), handle, size);
  RETURN_IF_ERROR(memory->Map());
  return memory;
}

absl::StatusOr<std::shared_ptr<DeviceMemory>> CudaDevice::Import(int descriptor, int64_t bytes) {
  CUmemGenericAllocationHandle handle = 0;
  // The descriptor is passed in the pointer itself. NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* const shared = reinterpret_cast<void*>(static_cast<uintptr_t>(descriptor));
  RETURN_IF_ERROR(
      Try(driver_.cuMemImportFromShareableHandle, &handle, shared, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  auto memory = std::make_shared<CudaMemory>(shared_from_this(), nullptr, handle, bytes);
  RETURN_IF_ERROR(memory->Map());
  return memory;
}

class CudaDevice::CudaStream final : public Stream {
 public:
  explicit CudaStream(std::shared_ptr<CudaDevice> device) : device_(std::move(device)) {}

  ~CudaStream() override {
    if (stream_ != nullptr) device_->Try(driver_.cuStreamDestroy, stream_).IgnoreError();
  }

  absl::Status Create() { return device_->Try(driver_.cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING); }

  void Copy(Place to, Place from, int64_t bytes) override {
    if (from.device == nullptr) {
      Add(driver_.cuMemcpyHtoDAsync, AddressOf(to.data), from.data, bytes, stream_);
    } else if (to.device == nullptr) {
      Add(driver_.cuMemcpyDtoHAsync, const_cast<std::byte*>(to.data), AddressOf(from.data), bytes, stream_);
    } else if (to.device == from.device) {
      Add(driver_.cuMemcpyDtoDAsync, AddressOf(to.data), AddressOf(from.data), bytes, stream_);
    } else {
      // The only copy that works whether or not one device may reach the other's memory.
      Add(driver_.cuMemcpyPeerAsync, AddressOf(to.data), Of(*to.device).context_, AddressOf(from.data),
          Of(*from.device).context_, bytes, stream_);
    }
  }

  void CopyRows(Place to, int64_t to_pitch, Place from, int64_t from_pitch, int64_t row_bytes,
                int64_t rows) override {
    CUDA_MEMCPY2D copy{};
    if (from.device == nullptr) {
      copy.srcMemoryType = CU_MEMORYTYPE_HOST;
      copy.srcHost = from.data;
      copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
      copy.dstDevice = AddressOf(to.data);
    } else {
      copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
      copy.srcDevice = AddressOf(from.data);
      copy.dstMemoryType = CU_MEMORYTYPE_HOST;
      copy.dstHost = const_cast<std::byte*>(to.data);
    }
    copy.srcPitch = from_pitch;
    copy.dstPitch = to_pitch;
    copy.WidthInBytes = row_bytes;
    copy.Height = rows;
    Add(driver_.cuMemcpy2DAsync, &copy, stream_);
  }

  void Zero(std::byte* data, int64_t bytes) override {
    Add(driver_.cuMemsetD8Async, AddressOf(data), 0, bytes, stream_);
  }

  void Launch(int64_t blocks, int threads, const void* argument) override {
    void* arguments[] = {const_cast<void*>(argument)};
    Add(driver_.cuLaunchKernel, device_->kernel_, blocks, 1, 1, threads, 1, 1, 0, stream_, arguments,
        nullptr);
  }

  // It asks the driver even if the device has failed, because earlier work may still be using memory.
  absl::StatusOr<bool> Idle() override {
    Enter();
    const CUresult result = driver_.cuStreamQuery(stream_);
    if (result == CUDA_ERROR_NOT_READY) return false;
    device_->Fail(driver_.Explain("a kernel or a copy", result));
    RETURN_IF_ERROR(device_->status());
    return true;
  }

  absl::Status Finish() override {
    if (!PollUntil(Clock::now() + kStreamTimeout, [this] { return Idle(); }).value_or(true))
      device_->Fail(Unavailable("a kernel or a copy did not finish within ",
                                weightsync::ToString(kStreamTimeout), "."));
    return device_->status();
  }

  void* Enter() override {
    device_->Fail(driver_.Try(driver_.cuCtxSetCurrent, device_->context_));
    return stream_;
  }

 private:
  template <typename Signature, typename... Arguments>
  void Add(const Function<Signature>& function, Arguments... arguments) {
    if (device_->status().ok()) device_->Fail(device_->Try(function, arguments...));
  }

  const Driver& driver_ = Driver::Get();
  const std::shared_ptr<CudaDevice> device_;
  CUstream stream_ = nullptr;
};

absl::StatusOr<std::unique_ptr<Stream>> CudaDevice::NewStream() {
  auto stream = std::make_unique<CudaStream>(shared_from_this());
  RETURN_IF_ERROR(stream->Create());
  return stream;
}

std::string CudaVersionText(int version) { return absl::StrCat(version / 1000, ".", version % 1000 / 10); }

absl::StatusOr<DeviceInfo> InfoOf(const Driver& driver, CUdevice handle) {
  CUuuid uuid{};
  char name[256] = {};
  RETURN_IF_ERROR(driver.Try(driver.cuDeviceGetUuid_v2, &uuid, handle));
  RETURN_IF_ERROR(driver.Try(driver.cuDeviceGetName, name, static_cast<int>(sizeof(name)) - 1, handle));
  ASSIGN_OR_RETURN(const int major, AttributeOf(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
  ASSIGN_OR_RETURN(const int minor, AttributeOf(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof(uuid.bytes)});
  for (int dash : {20, 16, 12, 8}) text.insert(dash, "-");
  return DeviceInfo{"GPU-" + text, name, 10 * major + minor};
}

using PciAddress = std::array<int, 3>;

PciAddress PciAddressOf(CUdevice handle) {
  return {AttributeOf(handle, CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID).value_or(0),
          AttributeOf(handle, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID).value_or(0),
          AttributeOf(handle, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID).value_or(0)};
}

// Under MPS, a GPU in exclusive-process mode serves many processes, so only trying tells.
absl::StatusOr<CUcontext> RetainContext(const Driver& driver, CUdevice handle, const std::string& uuid) {
  CUcontext context = nullptr;
  const absl::Status retained = driver.Try(driver.cuDevicePrimaryCtxRetain, &context, handle);
  if (retained.ok()) return context;
  const int mode = AttributeOf(handle, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE).value_or(CU_COMPUTEMODE_DEFAULT);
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
  RETURN_IF_ERROR(Watchdog::Start());  // Every use of a GPU begins here.
  const Driver& driver = Driver::Get();
  RETURN_IF_ERROR(driver.status);
  int count = 0;
  RETURN_IF_ERROR(driver.Try(driver.cuDeviceGetCount, &count));
  std::vector<DeviceInfo> devices;
  std::vector<PciAddress> addresses;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice handle = 0;
    RETURN_IF_ERROR(driver.Try(driver.cuDeviceGet, &handle, ordinal));
    ASSIGN_OR_RETURN(devices.emplace_back(), InfoOf(driver, handle));
    addresses.push_back(PciAddressOf(handle));
  }
  for (int i = 0; i < count; ++i) {
    for (const PciAddress& other : addresses) devices[i].rail += other < addresses[i] ? 1 : 0;
  }
  return devices;
}

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const std::string& uuid, int64_t limit) {
  ASSIGN_OR_RETURN(const std::vector<DeviceInfo> devices, ListDevices());
  const auto found = std::ranges::find(devices, uuid, &DeviceInfo::uuid);
  if (found == devices.end()) {
    return Unavailable("the agent sees ", Counted(std::ssize(devices), "GPU"), ", and ", uuid,
                       " is not among them.");
  }
  const Driver& driver = Driver::Get();
  CUdevice handle = 0;
  RETURN_IF_ERROR(driver.Try(driver.cuDeviceGet, &handle, static_cast<int>(found - devices.begin())));
  ASSIGN_OR_RETURN(const int has_vmm,
                   AttributeOf(handle, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED));
  if (has_vmm == 0) return Unavailable(uuid, " does not support CUDA's virtual memory management.");
  ASSIGN_OR_RETURN(CUcontext context, RetainContext(driver, handle, uuid));
  return std::make_shared<CudaDevice>(*found, handle, context, limit);
}

}  // namespace weightsync::device
