// Which agent coordinates, and which agents are told what.

#include "common/protocol.h"
#include "operator/reconcile/scene.h"

namespace weightsync {
namespace {

// A trainer's node is preferred: rollout nodes come and go, and without the trainer nothing advances anyway.
Coordination BestCandidate(const Scene& scene) {
  std::set<std::string> trainer_nodes;
  for (const Pod* pod : scene.trainers) trainer_nodes.insert(pod->node);
  for (const std::set<std::string>& nodes : {trainer_nodes, scene.nodes}) {
    for (const std::string& node : nodes) {
      if (const AgentSight* agent = scene.AgentOn(node); agent != nullptr && agent->answering)
        return {node, agent->address};
    }
  }
  return {};
}

// Agents that still reach it would be split from those of its ranks that the operator cannot reach.
bool IsReachedByOthers(const Scene& scene, const Coordination& coordinator) {
  return std::ranges::any_of(scene.nodes, [&](const std::string& node) {
    const pb::SyncState* state = scene.SyncOn(node);
    return state != nullptr && state->coordinator() == coordinator.named() && state->link_failure().empty();
  });
}

// A roster is as old as its agent's last answer, and ranks may have joined since. So an empty one counts only
// once no agent admits a pod, which each says for itself.
bool IsUnused(const Scene& scene, const Coordination& coordinator) {
  const pb::SyncState* own = scene.SyncOn(coordinator.node);
  if (own == nullptr || !scene.nodes.empty()) return false;
  const pb::Roster& roster = own->roster();
  if (roster.trainer().ranks() != 0 || !roster.replicas().empty() || roster.has_last_update()) return false;
  return std::ranges::none_of(scene.observed.agents, [&](const auto& agent) {
    const pb::SyncState* state = scene.SyncOn(agent.first);
    return state != nullptr && state->needed();
  });
}

}  // namespace

Coordination StoredCoordinator(const Resource& resource) {
  const kube::Json& stored = kube::At(resource.status, "coordinator");
  return {kube::TextAt(stored, "node"), kube::TextAt(stored, "address")};
}

// A move fails the calls under way and forgets the last commit, so a coordinator that works is never moved.
Coordination ChooseCoordinator(const Scene& scene) {
  Coordination present = StoredCoordinator(scene.resource);
  Coordination best = BestCandidate(scene);
  if (present.node.empty()) return best;
  const bool lost = scene.observed.coordinator_lost && !IsReachedByOthers(scene, present);
  if (lost && (!best.node.empty() || scene.nodes.empty())) return best;
  if (IsUnused(scene, present)) return {};
  if (const AgentSight* agent = scene.AgentOn(present.node); agent != nullptr && !agent->address.empty())
    present.address = agent->address;
  return present;
}

Assignment Assign(const Scene& scene) {
  Assignment assignment;
  if (scene.coordinator.node.empty()) return assignment;
  assignment.sync.set_spec(scene.resource.spec_text);
  assignment.sync.set_coordinator(scene.coordinator.named());
  assignment.sync.set_uid(scene.resource.meta.uid);
  assignment.sync.set_revision(scene.resource.generation);
  assignment.sync.set_highest_version(std::min(scene.highest(), kMaxVersion));
  assignment.nodes[scene.coordinator.node];
  for (const Pod* pod : scene.trainers) assignment.nodes[pod->node][pod->meta.uid].set_trainer(true);
  for (const GroupScene& group : scene.groups) {
    for (const Pod* pod : group.pods) assignment.nodes[pod->node][pod->meta.uid].add_groups(group.spec.name);
  }
  assignment.nodes.erase("");  // Of the pods that are not scheduled.
  return assignment;
}

pb::Configuration ConfigurationFor(const std::string& node,
                                   const std::map<std::string, Assignment>& assignments,
                                   const pb::Observation& seen) {
  pb::Configuration configuration;
  for (const auto& [name, assignment] : assignments) {
    if (const auto pods = assignment.nodes.find(node); pods != assignment.nodes.end()) {
      pb::SyncConfiguration& sync = (*configuration.mutable_syncs())[name] = assignment.sync;
      sync.mutable_pods()->insert(pods->second.begin(), pods->second.end());
      continue;
    }
    // A trainer's pod may finish before replicas have read its last version from the node. The agent is first
    // told that no pod may join, and only an answer given after that can let the sync go.
    const auto held = seen.syncs().find(name);
    if (held != seen.syncs().end() && held->second.needed() && !assignment.nodes.empty() &&
        held->second.uid() == assignment.sync.uid()) {
      (*configuration.mutable_syncs())[name] = assignment.sync;
    }
  }
  return configuration;
}

}  // namespace weightsync
