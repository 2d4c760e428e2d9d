// A device's memory, and the host's pinned pages.

#include <set>

#include "agent/device/cuda_device.h"

namespace weightsync {

// All of it comes from the virtual memory API, which alone gives descriptors.
class CudaDevice::Memory final : public DeviceMemory {
 public:
  Memory(std::shared_ptr<CudaDevice> device, std::shared_ptr<const void> grant,
         CUmemGenericAllocationHandle handle, size_t bytes)
      : device_(std::move(device)), grant_(std::move(grant)), handle_(handle), bytes_(bytes) {}

  ~Memory() override {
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
    CUmemAccessDesc access{};
    access.location = {CU_MEM_LOCATION_TYPE_DEVICE, user};
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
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
  const auto supports = [&](CUdevice_attribute attribute) {
    int value = 0;
    return driver_.cuDeviceGetAttribute(&value, attribute, handle_) == CUDA_SUCCESS && value != 0;
  };
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, handle_};
  if (tag == DeviceTag::kWindow) {
    if (!supports(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED))
      return Unavailable(info_.uuid, " cannot share its memory by file descriptors.");
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
  size_t unit = 0;
  RETURN_IF_ERROR(
      Try(driver_.cuMemGetAllocationGranularity, &unit, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
  const size_t size = (bytes + unit - 1) / unit * unit;
  absl::StatusOr<std::shared_ptr<const void>> grant = Grant(tag, static_cast<int64_t>(size));
  if (!grant.ok()) return grant.status();

  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(Try(driver_.cuMemCreate, &handle, size, &properties, 0));
  auto memory = std::make_shared<Memory>(shared_from_this(), *std::move(grant), handle, size);
  RETURN_IF_ERROR(memory->Map());
  return memory;
}

absl::StatusOr<std::shared_ptr<DeviceMemory>> CudaDevice::Import(int descriptor, int64_t bytes) {
  CUmemGenericAllocationHandle handle = 0;
  // The descriptor is passed in the pointer itself. NOLINTNEXTLINE(performance-no-int-to-ptr)
  void* const shared = reinterpret_cast<void*>(static_cast<uintptr_t>(descriptor));
  RETURN_IF_ERROR(
      Try(driver_.cuMemImportFromShareableHandle, &handle, shared, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  auto memory = std::make_shared<Memory>(shared_from_this(), nullptr, handle, bytes);
  RETURN_IF_ERROR(memory->Map());
  return memory;
}

absl::StatusOr<std::shared_ptr<const void>> CudaDevice::Pin(std::byte* data, int64_t bytes) {
  RETURN_IF_ERROR(Try(driver_.cuMemHostRegister, data, bytes, CU_MEMHOSTREGISTER_PORTABLE));
  pinned_ += bytes;
  return std::shared_ptr<const void>(data, [self = shared_from_this(), bytes](std::byte* pinned) {
    self->Try(self->driver_.cuMemHostUnregister, pinned).IgnoreError();
    self->pinned_ -= bytes;
  });
}

}  // namespace weightsync
