// The readiness gate of each rollout pod.

#include <set>

#include "common/text.h"
#include "operator/reconcile/scene.h"

namespace weightsync {

Gates JudgeGates(const Scene& scene) {
  const std::string sync = "WeightSync " + scene.resource.meta.name;
  // An engine whose agent or coordinator is away may be perfectly well. Closing its gate could stop the
  // generation that the next publish waits for.
  const bool blind = !scene.coordinator.node.empty() && scene.committed() == 0 && scene.highest() != 0;
  const auto away = [&](const Pod* pod) {
    const pb::SyncState* state = scene.SyncOn(pod->node);
    return state == nullptr || state->settling();
  };
  std::map<std::string, Verdict> joined;
  std::set<std::string> awaited;  // Their replicas' other ranks may only have lost their agent.
  for (const GroupScene& group : scene.groups) {
    const bool any_away =
        std::ranges::any_of(group.pods, [&](const Pod* pod) { return !pod->node.empty() && away(pod); });
    for (const pb::ReplicaState* replica : group.replicas) {
      for (const std::string& pod : replica->pods()) {
        if (any_away && replica->rank_group().ranks() < replica->rank_group().world_size())
          awaited.insert(pod);
        Verdict& verdict = joined.try_emplace(pod, Verdict{"True", "Current", ""}).first->second;
        const std::string name =
            "replica " + Quoted(replica->group() + "/" + replica->name()) + " of " + sync;
        if (replica->version() == 0) {
          verdict = {"False", "NoVersion", name + " holds no whole version."};
        } else if (replica->stale()) {
          verdict = {"False", "Stale", name + " has been behind for longer than staleAfter."};
        }
      }
    }
  }

  Gates gates;
  for (const GroupScene& group : scene.groups) {
    for (const Pod* pod : group.pods) {
      if (!pod->gate || (pod->gate->status == "True" && awaited.contains(pod->meta.uid))) continue;
      if (const auto found = joined.find(pod->meta.uid); found != joined.end()) {
        gates[pod->meta.uid] = found->second;
      } else if (pod->gate->status.empty() || (!blind && !away(pod))) {
        const std::string cause = WithoutSocket(scene, {pod});
        gates[pod->meta.uid] = {"False", "NotJoined",
                                cause.empty() ? "no rank in this pod has joined " + sync + "." : cause};
      }
    }
  }
  return gates;
}

}  // namespace weightsync
