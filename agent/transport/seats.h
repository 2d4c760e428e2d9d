#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "agent/transport/nccl_link.h"
#include "agent/transport/transport.h"

namespace weightsync {

// One sync's use of one GPU. Its NCCL links end with it. Thread-safe.
class Seat {
 public:
  explicit Seat(std::shared_ptr<Gpu> gpu) : gpu_(std::move(gpu)) {}
  ~Seat();

  const std::shared_ptr<Gpu>& gpu() const { return gpu_; }

  absl::StatusOr<std::shared_ptr<NcclLink>> OpenSender();

  // The link from the agent at `address`, which may still be joining. A broken one is made anew.
  absl::StatusOr<std::shared_ptr<NcclLink>> LinkFrom(const std::string& address,
                                                     const std::shared_ptr<Remote>& remote,
                                                     const std::string& sync);
  // Why such a link should not be tried now.
  absl::Status Shunned(const std::string& address) const;
  // `link` has broken under a transfer.
  void Blame(const std::string& address, NcclLink& link, Duration patience);
  void Forgive(const std::string& address);

 private:
  struct Ban {
    absl::Status cause;
    Time until;

    absl::Status Now() const { return Clock::now() < until ? cause : absl::OkStatus(); }
  };
  struct Route {
    std::shared_ptr<NcclLink> link;
    std::jthread pairing;  // Ends when the link breaks.
    int strikes = 0;
    Ban ban;
  };

  void BreakRoutes(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Gpu> gpu_;
  mutable absl::Mutex mutex_;
  std::vector<std::weak_ptr<NcclLink>> senders_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Route> routes_ ABSL_GUARDED_BY(mutex_);
  Ban ban_ ABSL_GUARDED_BY(mutex_);  // On all routes.
};

// The GPUs that one sync uses on this node. Thread-safe.
class Seats {
 public:
  // The seat lasts as long as anything holds it.
  std::shared_ptr<Seat> Take(const std::shared_ptr<Gpu>& gpu);
  std::vector<std::shared_ptr<Seat>> All() const;

 private:
  mutable absl::Mutex mutex_;
  std::map<const Gpu*, std::weak_ptr<Seat>> seats_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync
