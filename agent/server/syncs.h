#pragma once

#include <map>
#include <memory>
#include <string>

#include "agent.pb.h"
#include "agent/server/coordinator_host.h"
#include "agent/server/saved_state.h"
#include "agent/sync/node.h"

namespace weightsync {

// The spec of each sync in a configuration, if all are valid and this release can carry them out.
absl::StatusOr<std::map<std::string, Spec>> ParseSyncs(const pb::Configuration& configuration);

// The syncs that an agent is configured with. Thread-safe.
class Syncs {
 public:
  Syncs(const Services& services, SavedState& state) : services_(services), state_(state) {}

  // Takes all of it or, on an error, none.
  absl::Status Configure(const pb::Configuration& configuration);
  // Ends every sync, and leaves the saved state as it is.
  void Close();

  bool ready() const;
  absl::StatusOr<std::shared_ptr<Node>> FindNode(const std::string& sync) const;
  absl::StatusOr<std::shared_ptr<CoordinatorHost>> FindCoordinator(const std::string& sync) const;
  void Collect(Scrape& scrape) const;

 private:
  struct Sync {
    void Close(const absl::Status& cause) const;

    std::shared_ptr<CoordinatorHost> coordinator;  // Null if another agent coordinates.
    std::shared_ptr<Node> node;
  };

  const Services services_;
  SavedState& state_;
  mutable absl::Mutex mutex_;
  std::map<std::string, Sync> syncs_ ABSL_GUARDED_BY(mutex_);
  bool configured_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace weightsync
