#pragma once

#include <algorithm>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "agent/device/device.h"
#include "agent/kernels/kernels.h"
#include "agent/memory/arena.h"
#include "common/clock.h"

namespace weightsync::gpu {

// Device memory in which whole pieces travel from one window to another, or null.
using DeviceBuffer = std::shared_ptr<device::DeviceMemory>;

// Whether a GPU passed the self-test for device windows and for NCCL. It is usable without either.
struct GpuSupport {
  absl::Status windows;
  absl::Status nccl;
  // What NCCL calls the network that it took in the self-test, such as "IB" or "Socket". Empty if unknown.
  std::string nccl_network;
  // Why that network is slower than the node allows.
  absl::Status nccl_speed;
};

// For each GPU.
struct GpuLimits {
  int64_t memory = int64_t{1} << 30;
  int links = 32;
};

// An open device with its kernels and buffers, which all the ranks and links on it share. Thread-safe.
class Gpu : public std::enable_shared_from_this<Gpu> {
 public:
  enum class Use { kSend, kReceive, kStage };
  static constexpr int64_t kWarmUpBytes = 4096;
  // Where one link receives its warm-up, which no other link writes and nothing reads.
  struct LinkSlot {
    DeviceBuffer buffer;
    int64_t offset;
  };

  static absl::StatusOr<std::shared_ptr<Gpu>> Open(const std::string& uuid, const GpuLimits& limits,
                                                   GpuSupport support = {});

  Device& device() const { return *device_; }
  const std::string& uuid() const { return device_->info().uuid; }
  const kernels::Kernels& kernels() const { return *kernels_; }
  const GpuSupport& support() const { return support_; }
  // The size of a buffer, and of a window's slot.
  int64_t unit_bytes() const;

  // Returns a buffer with unknown contents, or fails at once if too many are in use. Each Use leaves two
  // buffers for those listed before it, because sending and receiving are what free the others.
  absl::StatusOr<DeviceBuffer> TakeBuffer(Use use);
  // What a new NCCL link sends to warm up, and a probe to measure. Nothing may write to it.
  const DeviceBuffer& zeros() const { return zeros_; }

  // One link may send, and one receive, at a time. The turn lasts until the result is dropped, which is null
  // if the deadline came first.
  std::shared_ptr<const void> TakeTurn(Use use, Time deadline);
  // Counts an NCCL communicator until the result is dropped, or says why there may be none.
  absl::StatusOr<std::shared_ptr<const LinkSlot>> TakeLinkSlot();
  int links() const {
    absl::MutexLock lock(&mutex_);
    return static_cast<int>(std::ranges::count(slots_taken_, true));
  }

  // Copies work without pinning, only more slowly, so a failure is just recorded for `unpinned` to report.
  void Pin(const Bytes& arena);
  absl::Status unpinned() const {
    absl::MutexLock lock(&mutex_);
    return unpinned_;
  }

 private:
  Gpu(std::shared_ptr<Device> device, int most_links, GpuSupport support)
      : device_(std::move(device)), support_(std::move(support)), slots_taken_(most_links) {}

  const std::shared_ptr<Device> device_;
  const GpuSupport support_;
  std::unique_ptr<kernels::Kernels> kernels_;
  DeviceBuffer zeros_;
  DeviceBuffer slots_;
  mutable absl::Mutex mutex_;
  bool turns_[2] ABSL_GUARDED_BY(mutex_) = {};
  std::vector<bool> slots_taken_ ABSL_GUARDED_BY(mutex_);
  // Freeing device memory waits for running kernels, so buffers stay until the GPU is closed.
  std::vector<DeviceBuffer> idle_ ABSL_GUARDED_BY(mutex_);
  int64_t in_use_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status unpinned_ ABSL_GUARDED_BY(mutex_);
};

// Opens GPUs for ranks. Thread-safe.
class Gpus {
 public:
  using Opening = std::shared_future<absl::StatusOr<std::shared_ptr<Gpu>>>;

  virtual ~Gpus() = default;
  // Returns at once. `uuid` comes from a client. The GPU stays open while anything holds it, or the result.
  virtual std::shared_ptr<const Opening> Open(const std::string& uuid) = 0;
};

// Fingerprints and copies on `device`, which outlives the result, with the CUDA executor's kernel. Work that
// is wholly on the host goes to the CPU's kernels.
absl::StatusOr<std::unique_ptr<kernels::Kernels>> CreateDeviceKernels(Device& device);

}  // namespace weightsync::gpu

namespace weightsync {
using gpu::DeviceBuffer, gpu::Gpu;
}  // namespace weightsync
