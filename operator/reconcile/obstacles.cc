// Why versions are not reaching replicas.

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "operator/reconcile/scene.h"

namespace weightsync {
namespace {

using Obstacles = std::vector<Obstacle>;

std::string GroupName(const GroupScene& group) { return "group " + Quoted(group.spec.name); }

void CheckSpec(const Scene& scene, Obstacles& found) {
  std::string refusal = scene.resource.refusal;
  for (const std::string& node : scene.nodes) {
    const pb::SyncState* state = scene.SyncOn(node);
    if (refusal.empty() && state != nullptr && state->revision() == scene.resource.generation &&
        !state->refusal().empty())
      refusal = absl::StrCat("the agent on node ", node, " refuses the spec: ", state->refusal());
  }
  if (!refusal.empty()) found.push_back({"SpecRefused", refusal});
}

std::string WithoutClaim(ClaimState state, const std::string& name_space) {
  if (state == ClaimState::kNotAllowed) {
    return absl::StrCat(
        "namespace ", name_space, " has no claim ", kSocketClaim,
        ", so its pods cannot start. An administrator gives it one with `kubectl label namespace ",
        name_space, " ", kClientLabel, "=true`.");
  }
  return absl::StrCat("the claim ", kSocketClaim, " of namespace ", name_space,
                      state == ClaimState::kDeleting
                          ? " is being deleted, so no pod can start with it. It is made again once the pods "
                            "that mount it are gone."
                          : " is not bound. If that lasts, its Events or the operator's log say why.");
}

// Only the pods of a side that still lacks ranks: selectors may also match pods that run none.
void CheckSockets(const Scene& scene, Obstacles& found) {
  std::vector<const Pod*> awaited;
  if (scene.roster == nullptr || !IsComplete(scene.roster->trainer())) awaited = scene.trainers;
  for (const GroupScene& group : scene.groups) {
    if (group.joined < group.spec.min_replicas)
      awaited.insert(awaited.end(), group.pods.begin(), group.pods.end());
  }
  if (scene.observed.claim != ClaimState::kBound && std::ranges::any_of(awaited, &Pod::has_claim))
    found.push_back({"NoSocketClaim", WithoutClaim(scene.observed.claim, scene.resource.meta.name_space)});
  // While the coordinator is silent, it is unknown who has joined.
  if (scene.roster == nullptr && !scene.coordinator.node.empty()) return;
  if (std::string cause = WithoutSocket(scene, awaited); !cause.empty())
    found.push_back({"NoSocket", std::move(cause)});
}

void CheckPods(const Scene& scene, Obstacles& found) {
  const std::string none = "no live pod in namespace " + scene.resource.meta.name_space + " matches ";
  const auto unscheduled = [](const std::vector<const Pod*>& pods) {
    std::vector<std::string> names;
    for (const Pod* pod : pods) {
      if (pod->node.empty()) names.push_back(pod->meta.name);
    }
    return names;
  };
  const std::string strays =
      scene.strays.empty()
          ? ""
          : absl::StrCat(" The label ", kSyncLabel,
                         " gives no role, and no selector matches: ", Listed(scene.strays), ".");
  if (scene.trainers.empty()) found.push_back({"NoTrainerPods", none + "spec.trainer.selector." + strays});
  if (const auto names = unscheduled(scene.trainers);
      !names.empty() && !(scene.roster && IsComplete(scene.roster->trainer())))
    found.push_back({"PodsNotScheduled", "pods of the trainer have no node: " + Listed(names) + "."});
  for (const GroupScene& group : scene.groups) {
    if (group.joined >= group.spec.min_replicas) continue;
    if (group.pods.empty())
      found.push_back({"NoRolloutPods", absl::StrCat(none, "the selector of ", GroupName(group), ".",
                                                     scene.trainers.empty() ? "" : strays)});
    if (const auto names = unscheduled(group.pods); !names.empty())
      found.push_back(
          {"PodsNotScheduled", "pods of " + GroupName(group) + " have no node: " + Listed(names) + "."});
  }
}

void CheckAgents(const Scene& scene, Obstacles& found) {
  std::vector<std::string> bare;
  Obstacles silent;
  Obstacles cut_off;
  for (const std::string& node : scene.nodes) {
    const std::string name = node == scene.coordinator.node ? node + " (the coordinator)" : node;
    const AgentSight* agent = scene.AgentOn(node);
    const pb::SyncState* state = scene.SyncOn(node);
    if (agent == nullptr) {
      bare.push_back(name);
    } else if (!agent->problem.empty()) {
      silent.push_back({"AgentUnreachable", absl::StrCat("on node ", name, ", ", agent->problem)});
    } else if (state != nullptr && scene.roster != nullptr && !state->link_failure().empty()) {
      // The cause's wording changes from one attempt to the next. The agent's log has it.
      cut_off.push_back({"CoordinatorUnreachable",
                         absl::StrCat("the agent on node ", node, " cannot reach the coordinator on node ",
                                      scene.coordinator.node, " at ", scene.coordinator.address,
                                      ". Check network policies, and its log.")});
    }
  }
  if (!bare.empty()) {
    found.push_back(
        {"NoAgent", absl::StrCat("no agent's pod is on ", bare.size() == 1 ? "node " : "nodes ", Listed(bare),
                                 ". Check the DaemonSet's tolerations and node selector.")});
  }
  found.insert(found.end(), silent.begin(), silent.end());
  found.insert(found.end(), cut_off.begin(), cut_off.end());
  if (found.empty() && scene.configuring())
    found.push_back({"Configuring", "the agents are being configured."});
}

std::string RefusedJoin(const Scene& scene) {
  for (const std::string& node : scene.nodes) {
    if (const pb::SyncState* state = scene.SyncOn(node); state != nullptr && !state->refused_join().empty())
      return absl::StrCat(" A rank on node ", node, " was refused: ", state->refused_join());
  }
  return "";
}

void CheckMembers(const Scene& scene, const pb::RankGroupState& trainer, Obstacles& found) {
  std::string refused = RefusedJoin(scene);  // Told once.
  if (!IsComplete(trainer) && !scene.trainers.empty()) {
    const std::string absent = trainer.ranks() == 0 ? "no rank of the trainer has joined" : trainer.absent();
    found.push_back({"WaitingForTrainer", absent + "." + std::exchange(refused, "")});
  }
  for (const GroupScene& group : scene.groups) {
    if (group.joined >= group.spec.min_replicas || group.pods.empty()) continue;
    const auto partial = std::ranges::find_if(
        group.replicas, [](const auto* each) { return !IsComplete(each->rank_group()); });
    found.push_back(
        {"WaitingForReplicas",
         absl::StrCat(GroupName(group), " needs ", Counted(group.spec.min_replicas, "replica"), ", and has ",
                      group.joined,
                      partial == group.replicas.end() ? "" : ": " + (*partial)->rank_group().absent(), ".",
                      std::exchange(refused, ""))});
  }
  if (!trainer.refusal().empty()) found.push_back({"LayoutRefused", trainer.refusal()});
  for (const pb::ReplicaState& replica : scene.roster->replicas()) {
    if (!replica.rank_group().refusal().empty())
      found.push_back({"LayoutRefused", replica.rank_group().refusal()});
  }
}

void CheckProgress(const Scene& scene, const pb::RankGroupState& trainer, Obstacles& found) {
  if (!trainer.failure().empty()) found.push_back({"PublishFailed", trainer.failure()});
  if (scene.committed() == 0) {
    found.push_back(
        {"WaitingForPublish", scene.highest() == 0
                                  ? "the trainer has not published a version."
                                  : "the coordinator has no version until the trainer next publishes."});
    return;
  }
  for (const GroupScene& group : scene.groups) {
    std::vector<std::string> behind;
    for (const pb::ReplicaState* replica : group.replicas) {
      if (IsServing(*replica) || !IsComplete(replica->rank_group()) ||
          !replica->rank_group().refusal().empty())
        continue;
      if (!replica->rank_group().failure().empty()) {
        found.push_back(
            {"UpdateFailed", "replica " + ReplicaName(*replica) + ": " + replica->rank_group().failure()});
      } else if (replica->stale() || group.serving < group.spec.min_replicas) {
        behind.push_back(ReplicaName(*replica));  // A joiner that is not needed has staleAfter to catch up.
      }
    }
    if (!behind.empty())
      found.push_back({"ReplicasBehind", "the newest version has not been taken by " + Listed(behind) + "."});
  }
}

}  // namespace

std::string WithoutSocket(const Scene& scene, const std::vector<const Pod*>& pods) {
  std::set<std::string> names;
  bool labelled = true;
  for (const Pod* pod : pods) {
    if (pod->has_socket) continue;
    names.insert(pod->meta.name);
    labelled &= std::ranges::any_of(pod->labels, [](const auto& label) { return label.first == kSyncLabel; });
  }
  if (names.empty()) return "";
  const bool one = names.size() == 1;
  const std::string lack = absl::StrCat(one ? "pod " : "pods ", Listed({names.begin(), names.end()}),
                                        one ? " lacks" : " lack", " the agent's socket or a token for it");
  if (!labelled) {
    return absl::StrCat(lack, ". Create ", one ? "it" : "them", " with the label `", kSyncLabel, ": ",
                        scene.resource.meta.name,
                        "`, or with the two volumes that docs/kubernetes.md shows.");
  }
  return absl::StrCat(lack, ", despite the label ", kSyncLabel,
                      ". That acts only when a pod is created, and only if the cluster has the "
                      "MutatingAdmissionPolicy weightsync-inject. Without one, add the two volumes that "
                      "docs/kubernetes.md shows.");
}

std::vector<Obstacle> FindObstacles(const Scene& scene) {
  Obstacles found;
  CheckSpec(scene, found);
  CheckSockets(scene, found);
  CheckPods(scene, found);
  CheckAgents(scene, found);
  if (scene.roster != nullptr) {
    CheckMembers(scene, scene.roster->trainer(), found);
    CheckProgress(scene, scene.roster->trainer(), found);
  }
  return found;
}

}  // namespace weightsync
