#pragma once

#include <atomic>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "agent/device/device.h"
#include "agent/device/driver.h"

namespace weightsync {

// Uses the device's primary context, which is the one that NCCL's runtime finds.
class CudaDevice final : public Device, public std::enable_shared_from_this<CudaDevice> {
 public:
  // Takes over one reference to `context`.
  CudaDevice(DeviceInfo info, CUdevice handle, CUcontext context, int64_t limit)
      : info_(std::move(info)), handle_(handle), context_(context), limit_(limit) {}
  ~CudaDevice() override;

  static const CudaDevice& Of(const Device& device) { return static_cast<const CudaDevice&>(device); }

  const DeviceInfo& info() const override { return info_; }
  absl::Status status() const override;
  int64_t limit() const override { return limit_; }
  int64_t Held(DeviceTag tag) const override;
  int64_t pinned() const override { return pinned_; }
  absl::Status Load(const void* image, const std::vector<const char*>& kernels) override;

  // cuda_memory.cc
  absl::StatusOr<std::shared_ptr<DeviceMemory>> Allocate(DeviceTag tag, int64_t bytes) override;
  absl::StatusOr<std::shared_ptr<DeviceMemory>> Import(int descriptor, int64_t bytes) override;
  absl::StatusOr<std::shared_ptr<const void>> Pin(std::byte* data, int64_t bytes) override;

  // cuda_stream.cc
  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override;

 private:
  class Memory;
  class Queue;

  // Calls the driver with this device's context current.
  template <typename Signature, typename... Arguments>
  absl::Status Try(const Function<Signature>& function, Arguments... arguments) const {
    RETURN_IF_ERROR(driver_.Try(driver_.cuCtxSetCurrent, context_));
    return driver_.Try(function, arguments...);
  }
  // Unless `cause` is OK, or the device has failed already.
  void Fail(const absl::Status& cause);
  // The bytes count against the limit until the result is dropped.
  absl::StatusOr<std::shared_ptr<const void>> Grant(DeviceTag tag, int64_t bytes);

  const Driver& driver_ = Driver::Get();
  const DeviceInfo info_;
  const CUdevice handle_;
  CUcontext context_;
  const int64_t limit_;
  CUmodule module_ = nullptr;
  std::vector<CUfunction> kernels_;
  std::atomic<int64_t> pinned_ = 0;
  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  int64_t held_[std::size(kDeviceTags)] ABSL_GUARDED_BY(mutex_) = {};
};

}  // namespace weightsync
