#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "control.pb.h"
#include "operator/reconcile/objects.h"

namespace weightsync {

// What is known of one node's agent. One that has neither answered nor has a problem is new.
struct AgentSight {
  std::string address;
  bool answering = false;
  // Why it has not answered for some seconds.
  std::string problem;
  // The resource's sync, if the agent answers and has it.
  std::optional<pb::SyncState> sync;
};

// The claim by which a namespace's pods reach their agents.
enum class ClaimState { kBound, kAwaited, kDeleting, kNotAllowed };

struct Observed {
  // By node, for each node that has an agent's pod.
  std::map<std::string, AgentSight> agents;
  // The agent that the status names as the coordinator has been silent for too long.
  bool coordinator_lost = false;
  ClaimState claim = ClaimState::kBound;
};

// What agents are to be told of one resource.
struct Assignment {
  // Without pods. No agent is told of it while it has no coordinator.
  pb::SyncConfiguration sync;
  // The nodes that must have it, and the roles of their pods by UID.
  std::map<std::string, std::map<std::string, pb::PodRoles>> nodes;
};

struct Event {
  bool warning;
  std::string reason;
  std::string note;
};

// By the pod's UID. A selected pod that is left out keeps the gate that it has.
using Gates = std::map<std::string, Verdict>;

struct Decision {
  Assignment assignment;
  // Unset if there is nothing to write.
  std::optional<kube::Json> status;
  // To be recorded once the status is written.
  std::vector<Event> events;
  Gates gates;
  // The decision may change with time alone.
  bool recheck = false;
};

// Pure. `pods` may be any, and those that have finished are not among them.
Decision Reconcile(const Resource& resource, const Pods& pods, const Observed& observed, absl::Time now);

// All that one agent is to do. `seen` is its last answer. Pure.
pb::Configuration ConfigurationFor(const std::string& node,
                                   const std::map<std::string, Assignment>& assignments,
                                   const pb::Observation& seen);

}  // namespace weightsync
