#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/device/nccl.h"
#include "agent/transport/device_buffer.h"
#include "common/interrupt.h"

namespace weightsync::transport {

// How long a sender gives one exchange, under a sync's timeout. Joining and receiving get twice that, which
// still leaves most of the timeout for the host transport.
inline Duration NcclPatience(Duration timeout) {
  return std::min<Duration>(timeout / 6, std::chrono::seconds(30));
}

// NCCL takes two ranks on one GPU only if they differ in this.
std::string NcclHost();

// One end of a communicator of two ranks, which carries bytes one way. All its NCCL calls are made on a
// thread of its own, so that one that hangs holds up nobody. It lasts until it is broken. Thread-safe.
class NcclLink {
 public:
  enum class End { kSender, kReceiver };

  static absl::StatusOr<std::shared_ptr<NcclLink>> Open(const std::shared_ptr<Gpu>& gpu, End end);

  Gpu& gpu() const { return *gpu_; }

  // The sender's id, which the receiver is to be given.
  absl::StatusOr<std::string> AwaitId(Duration patience, const Wait& wait);
  // What the two ends have agreed on. The receiver joins once it has this.
  void SetPairing(const pb::Pairing& pairing) {
    absl::MutexLock lock(&mutex_);
    pairing_ = pairing;
  }
  std::optional<pb::Pairing> pairing() const {
    absl::MutexLock lock(&mutex_);
    return pairing_;
  }
  // `meanwhile` is called at each heartbeat. Its error ends the wait.
  absl::Status AwaitJoined(Duration patience, const Wait& wait,
                           const std::function<absl::Status()>& meanwhile = nullptr);

  // Kernels of several communicators can block one another, so each exchange needs its GPU's turn. A new
  // link's warm-up takes none, as its two ends could not agree on an order. The join's deadline covers it.
  absl::StatusOr<std::shared_ptr<const void>> AwaitTurn(const Wait& wait) const;
  // Sends or receives the ranges as one group. Both ends must stay in step, so any failure breaks the
  // link.
  absl::Status Exchange(const DeviceBuffer& buffer, std::vector<ByteRange> ranges, Duration patience,
                        const Wait& wait);

  // Aborts the communicator. The first cause sticks. A kCancelled cause means that NCCL is not at fault.
  void Break(const absl::Status& cause);
  Interrupt& broken() { return broken_; }
  Duration longest_failed_wait() const {
    absl::MutexLock lock(&mutex_);
    return longest_failed_wait_;
  }

 private:
  struct Job {
    DeviceBuffer buffer;
    std::vector<ByteRange> ranges;
  };

  NcclLink(std::shared_ptr<Gpu> gpu, End end) : gpu_(std::move(gpu)), end_(end) {}

  // The link breaks if `patience` runs out, but not if `wait` ends first.
  absl::Status AwaitState(const char* what, Duration patience, const Wait& wait,
                          const std::function<bool()>& reached,
                          const std::function<absl::Status()>& meanwhile = nullptr);

  // On the link's thread.
  void Run();
  absl::Status Serve(device::Stream& stream, Job& job);
  absl::StatusOr<std::string> AgreeOnId(device::Stream& stream);
  absl::Status RunJob(device::Communicator& communicator, device::Stream& stream, const Job& job);
  absl::Status Poll(const std::function<absl::StatusOr<bool>()>& done);

  const std::shared_ptr<Gpu> gpu_;
  const End end_;
  Interrupt broken_;
  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::string id_ ABSL_GUARDED_BY(mutex_);
  std::optional<pb::Pairing> pairing_ ABSL_GUARDED_BY(mutex_);
  Duration longest_failed_wait_ ABSL_GUARDED_BY(mutex_) = {};
  bool joined_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<Job> job_ ABSL_GUARDED_BY(mutex_);  // Set until the job is done.
};

}  // namespace weightsync::transport
