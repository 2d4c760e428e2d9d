#pragma once

#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "agent/store/frame_log.h"
#include "agent/sync/ways.h"

namespace weightsync {

// Holds what a round fetches for as long as other ranks, here or down the chain, may want it too. A thread
// does the fetching, so a slow engine holds up no other. It only saves the source's link: whatever it lacks,
// a round fetches for itself. Thread-safe.
class Depot {
 public:
  struct Batch {
    const Peer* source;
    std::vector<Peer::Want> wants;  // Each has its target.
  };

  // Fetches until it has finished or is destroyed.
  class Order {
   public:
    ~Order() { stop_.Raise(absl::CancelledError()); }

   private:
    friend class Depot;
    Interrupt stop_;
    std::jthread thread_;
  };

  struct Found {
    enum State { kSettled, kPending, kUnordered };

    std::optional<std::vector<Frame>> route;
    State state = kSettled;
    Time heard;  // While it is pending: when its order last had word from another node.
  };

  explicit Depot(Account account) : account_(std::move(account)) {}

  // Orders the wants that are neither here nor on order. Even with none, it tells relayed fetches that there
  // is nothing more to wait for. The order has `ways`, the batches' sources and `berth` to itself.
  std::unique_ptr<Order> Place(Ways& ways, std::vector<Batch> batches, Time deadline, const Berth* berth);
  // Waits at most until `until` for the piece to be settled. With no lane, it looks in all and does not wait.
  Found Find(uint64_t version, std::optional<uint64_t> lane, uint64_t piece, std::optional<uint64_t> held,
             uint64_t target, Time until) const;

  void Retain(const pb::Retain& retain);

 private:
  // What one lane has fetched of one version. The depot's mutex guards all but `frames`.
  struct Lot {
    explicit Lot(const Account& account) : frames(account, "pieces to relay") {}

    FrameLog frames;
    absl::flat_hash_set<uint64_t> pending;
    Time heard;
  };

  void Run(Lot& lot, Ways& ways, std::vector<Batch>& batches, const Wait& wait, const Berth* berth);
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Account account_;
  mutable absl::Mutex mutex_;
  // By version and lane.
  std::map<std::pair<uint64_t, uint64_t>, std::shared_ptr<Lot>> lots_ ABSL_GUARDED_BY(mutex_);
  pb::Retain retain_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync
