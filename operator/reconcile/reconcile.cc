#include "operator/reconcile/scene.h"

namespace weightsync {

Decision Reconcile(const Resource& resource, const Pods& pods, const Observed& observed, absl::Time now) {
  const Scene scene(resource, pods, observed);
  Decision decision{.assignment = Assign(scene), .gates = JudgeGates(scene)};
  const AgentSight* coordinator = scene.AgentOn(scene.coordinator.node);
  decision.recheck = !scene.coordinator.node.empty() && (coordinator == nullptr || !coordinator->answering);

  // The moment between a change and the agents' answers is not worth a write, and would make Ready flap.
  if (scene.configuring() && scene.coordinator == StoredCoordinator(resource)) return decision;
  kube::Json status = MakeStatus(scene, now);
  if (status == resource.status) return decision;
  decision.events = EventsBetween(resource.status, status);
  decision.status.emplace(std::move(status));
  return decision;
}

}  // namespace weightsync
