#pragma once

#include <set>
#include <string>
#include <vector>

#include "common/endpoint.h"
#include "operator/reconcile/reconcile.h"

namespace weightsync {

struct Coordination {
  bool operator==(const Coordination&) const = default;
  // As agents know it.
  std::string named() const { return NamedAddress(node, address); }

  std::string node;  // Empty for none.
  std::string address;
};

// A group of replicas, counted.
struct GroupScene {
  const Spec::Group& spec;
  std::vector<const Pod*> pods;
  std::vector<const pb::ReplicaState*> replicas;
  int64_t joined = 0;
  int64_t current = 0;
  int64_t serving = 0;
};

// One resource, and all that bears on it. It refers to what it was made from.
struct Scene {
  Scene(const Resource& resource, const Pods& pods, const Observed& observed);

  // Null if the node has no agent's pod.
  const AgentSight* AgentOn(const std::string& node) const;
  // Null unless the node's agent answers, and has this resource's sync.
  const pb::SyncState* SyncOn(const std::string& node) const;
  // The version that replicas can be given, or 0.
  uint64_t committed() const { return roster != nullptr ? roster->last_update().version() : 0; }
  // The newest that there has ever been.
  uint64_t highest() const;
  // Some agent will have been told within moments.
  bool configuring() const;

  const Resource& resource;
  const Observed& observed;
  std::vector<const Pod*> trainers;
  std::vector<GroupScene> groups;
  // The names of pods that are labelled for this resource, and that it does not select.
  std::vector<std::string> strays;
  // Those with selected pods, and the coordinator's.
  std::set<std::string> nodes;
  Coordination coordinator;
  // Null if the coordinator has not told.
  const pb::Roster* roster = nullptr;
};

// Whether it holds one whole version, and is not overdue for a newer one.
inline bool IsServing(const pb::ReplicaState& replica) { return replica.version() != 0 && !replica.stale(); }
inline bool IsComplete(const pb::RankGroupState& ranks) {
  return ranks.ranks() != 0 && ranks.ranks() == ranks.world_size();
}
// With its pods and nodes.
std::string ReplicaName(const pb::ReplicaState& replica);

Coordination StoredCoordinator(const Resource& resource);

// The policies, one file each.
Coordination ChooseCoordinator(const Scene& scene);
Assignment Assign(const Scene& scene);
Gates JudgeGates(const Scene& scene);
kube::Json MakeStatus(const Scene& scene, absl::Time now);
std::vector<Event> EventsBetween(const kube::Json& before, const kube::Json& after);

// Something that keeps versions from reaching replicas.
struct Obstacle {
  std::string reason;
  std::string message;
};
// Which of these pods cannot reach their agent, and what to do. Empty if all can.
std::string WithoutSocket(const Scene& scene, const std::vector<const Pod*>& pods);
// Causes come before their effects.
std::vector<Obstacle> FindObstacles(const Scene& scene);

}  // namespace weightsync
