#pragma once

#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "agent/kernels/cuda/launch.h"

namespace weightsync::cuda {

// The most fingerprints in one launch.
inline constexpr int64_t kMostJobs = 256;

// What one thread needs to run kernels.
struct Lane {
  // Pinned, so that queuing a copy of it does not wait for the stream. It has its pages to itself.
  struct alignas(64 << 10) Board {
    FingerprintJob jobs[kMostJobs];
    uint64_t sums[kMostJobs];
  };

  static absl::StatusOr<std::unique_ptr<Lane>> Create(Device& device);

  std::unique_ptr<Board> board = std::make_unique<Board>();
  std::shared_ptr<const void> pin;
  std::shared_ptr<DeviceMemory> memory;
  std::unique_ptr<Stream> compute;
  // In `memory`.
  std::byte* jobs;
  std::byte* sums;
};

// A device's lanes. There are more as threads need them, while they stay a small part of its limit.
class Lanes {
 public:
  Lanes(Device& device, std::unique_ptr<Lane> first) : device_(device) { free_.push_back(std::move(first)); }

  // Waits for one if it must. The lane is given back when the result is dropped.
  std::shared_ptr<Lane> Take();

 private:
  Device& device_;
  absl::Mutex mutex_;
  std::vector<std::unique_ptr<Lane>> free_ ABSL_GUARDED_BY(mutex_);
  int tried_ ABSL_GUARDED_BY(mutex_) = 1;
};

}  // namespace weightsync::cuda
