#include "agent/device/cuda_device.h"
#include "agent/device/poll.h"

namespace weightsync {
namespace {

// The agent's own work takes milliseconds, but it waits its turn behind an engine's kernels.
constexpr std::chrono::seconds kStreamPatience(60);

}  // namespace

class CudaDevice::Queue final : public Stream {
 public:
  explicit Queue(std::shared_ptr<CudaDevice> device) : device_(std::move(device)) {}

  ~Queue() override {
    if (stream_ != nullptr) device_->Try(driver_.cuStreamDestroy, stream_).IgnoreError();
  }

  absl::Status Create() { return device_->Try(driver_.cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING); }

  const Device& device() const override { return *device_; }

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

  void Launch(int kernel, Grid grid, int threads, const void* argument) override {
    void* arguments[] = {const_cast<void*>(argument)};
    Add(driver_.cuLaunchKernel, device_->kernels_[kernel], grid.x, grid.y, 1, threads, 1, 1, 0, stream_,
        arguments, nullptr);
  }

  // Also on a device that has failed, what was queued before may still be using its memory.
  absl::StatusOr<bool> Idle() override {
    Enter();
    const CUresult result = driver_.cuStreamQuery(stream_);
    if (result == CUDA_ERROR_NOT_READY) return false;
    device_->Fail(driver_.Explain("a kernel or a copy", result));
    RETURN_IF_ERROR(device_->status());
    return true;
  }

  absl::Status Finish() override {
    if (!PollUntil(Clock::now() + kStreamPatience, [this] { return Idle(); }).value_or(true))
      device_->Fail(Unavailable("a kernel or a copy did not finish within ", ToString(kStreamPatience), "."));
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
  auto stream = std::make_unique<Queue>(shared_from_this());
  RETURN_IF_ERROR(stream->Create());
  return stream;
}

}  // namespace weightsync
