#pragma once

#include <map>
#include <memory>
#include <string>

#include "agent/node/node.h"
#include "agent/server/coordinator_host.h"
#include "agent/server/roles.h"
#include "agent/server/saved_state.h"
#include "control.pb.h"

namespace weightsync::server {

// The syncs that an agent is configured with. Thread-safe.
class Syncs {
 public:
  Syncs(const node::Services& services, SavedState& state) : services_(services), state_(state) {}

  // Takes all of it or, on an error, none. A sync whose spec cannot be carried out goes on as it was, and
  // Observe gives the reason.
  absl::Status Configure(const pb::Configuration& request);
  pb::Observation Observe() const;
  // Ends every sync, and leaves the saved state as it is.
  void Close();

  // Zero until it is configured, and once it is closed.
  uint64_t generation() const {
    absl::MutexLock lock(&mutex_);
    return closed_ ? 0 : generation_;
  }
  Roles& roles() { return roles_; }
  absl::StatusOr<std::shared_ptr<node::Node>> FindNode(const std::string& sync) const;
  absl::StatusOr<std::shared_ptr<CoordinatorHost>> FindCoordinator(const std::string& sync) const;
  // Empty outside Kubernetes.
  std::string UidOf(const std::string& sync) const;
  // For the status. `result` is that of a rank's attempt to join.
  void NoteJoin(const std::string& sync, const absl::Status& result);
  void Collect(Scrape& scrape) const;

 private:
  struct Sync {
    void Close(const absl::Status& cause) const;

    pb::SyncState state;                           // The part that Syncs itself knows.
    std::shared_ptr<CoordinatorHost> coordinator;  // Null if another agent coordinates.
    std::shared_ptr<node::Node> node;              // Null if no spec of it could ever be carried out.
  };

  // Gives the sync its spec and coordinator. What it no longer needs is closed and put in `ended`.
  absl::Status Run(const std::string& name, const Spec& spec, std::vector<Sync>& ended)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const node::Services services_;
  SavedState& state_;
  Roles roles_;
  mutable absl::Mutex mutex_;
  std::map<std::string, Sync> syncs_ ABSL_GUARDED_BY(mutex_);
  uint64_t generation_ ABSL_GUARDED_BY(mutex_) = 0;
  std::string address_ ABSL_GUARDED_BY(mutex_);  // Empty until it is configured.
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace weightsync::server
