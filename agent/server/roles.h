#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "agent/server/token_reviewer.h"
#include "common/interrupt.h"
#include "control.pb.h"
#include "window.pb.h"

namespace weightsync::server {

// A role that a pod's rank has taken.
struct RoleGrant {
  PodIdentity pod;
  std::string sync;
  bool trainer = false;
  std::string group;
  // Raised when the selectors no longer give the pod that role.
  Interrupt revoked;
};

// Which of this node's pods may take which roles, as the operator last said. Thread-safe.
class Roles {
 public:
  void Set(const pb::Configuration& configuration);

  // Fills in the pod of `join` and, if only one group selects the pod, its group. A new pod can start before
  // the operator has reported it, so this waits a few seconds for a missing role. Fails with a SpecError.
  absl::StatusOr<std::shared_ptr<RoleGrant>> Take(const PodIdentity& pod, pb::Join& join);
  // Whether the pod may take any role in the sync. Fails with a SpecError.
  absl::Status CheckAny(const PodIdentity& pod, const std::string& sync);
  // The syncs that give the pod some role, in order.
  std::vector<std::string> Selecting(const PodIdentity& pod);

 private:
  const pb::PodRoles* Find(const RoleGrant& grant) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status Check(const RoleGrant& grant) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  pb::Configuration configuration_ ABSL_GUARDED_BY(mutex_);
  std::list<std::weak_ptr<RoleGrant>> grants_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::server
