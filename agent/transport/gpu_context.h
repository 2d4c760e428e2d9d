#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "agent/transport/nccl_link.h"
#include "agent/transport/transport.h"
#include "common/backoff.h"

namespace weightsync::transport {

// One sync's use of one GPU. Its NCCL links end with it. Thread-safe.
class GpuContext {
 public:
  explicit GpuContext(std::shared_ptr<Gpu> gpu) : gpu_(std::move(gpu)) {}
  ~GpuContext();

  const std::shared_ptr<Gpu>& gpu() const { return gpu_; }

  absl::StatusOr<std::shared_ptr<NcclLink>> OpenSender();

  // The link from the agent at `address`, which may still be joining. A broken one is made anew.
  absl::StatusOr<std::shared_ptr<NcclLink>> LinkFrom(const std::string& address,
                                                     const std::shared_ptr<Remote>& remote,
                                                     const std::string& sync);
  // Fails, with the last cause, while NCCL should not be tried with that agent.
  absl::Status Paused(const std::string& address) const;
  // Records that `link` broke during a transfer, which pauses NCCL with that agent.
  void NoteFailure(const std::string& address, NcclLink& link, Duration patience);
  // Records that a transfer has worked, which resets the back-off.
  void NoteSuccess(const std::string& address);

 private:
  // A time in which NCCL is not tried, and why.
  struct Pause {
    void Start(const absl::Status& why, Duration first, Duration longest) {
      cause = why;
      backoff.Fail(first, longest);
    }
    absl::Status status() const { return backoff.waiting() ? cause : absl::OkStatus(); }

    absl::Status cause;
    Backoff backoff;
  };
  // An agent that this GPU receives from.
  struct Peer {
    std::shared_ptr<NcclLink> link;
    std::jthread pairing;  // Ends when the link breaks.
    Pause after_refusal;
    Pause after_failure;
  };

  absl::Status Paused(const Peer& peer) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void BreakReceivers(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Gpu> gpu_;
  mutable absl::Mutex mutex_;
  std::vector<std::weak_ptr<NcclLink>> senders_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Peer> peers_ ABSL_GUARDED_BY(mutex_);
  Pause after_hang_ ABSL_GUARDED_BY(mutex_);  // For every peer.
};

// The GPUs that one sync uses on this node. Thread-safe.
class GpuContexts {
 public:
  // The context lasts as long as anything holds it.
  std::shared_ptr<GpuContext> Take(const std::shared_ptr<Gpu>& gpu);
  std::vector<std::shared_ptr<GpuContext>> All() const;

 private:
  mutable absl::Mutex mutex_;
  std::map<const Gpu*, std::weak_ptr<GpuContext>> gpus_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::transport
