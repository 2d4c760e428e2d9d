#include "operator/reconcile/scene.h"

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace weightsync {

Scene::Scene(const Resource& resource, const Pods& pods, const Observed& observed)
    : resource(resource), observed(observed) {
  for (const Spec::Group& group : resource.spec.groups) groups.push_back({group});
  for (const std::shared_ptr<const Pod>& pod : pods) {
    const bool trains = resource.SelectsTrainer(*pod);
    const std::vector<std::string> names = resource.GroupsOf(*pod);
    if (trains) trainers.push_back(pod.get());
    for (GroupScene& group : groups) {
      if (std::ranges::find(names, group.spec.name) != names.end()) group.pods.push_back(pod.get());
    }
    if ((trains || !names.empty()) && !pod->node.empty()) nodes.insert(pod->node);
    if (!trains && names.empty() && resource.IsNamedBy(*pod)) strays.push_back(pod->meta.name);
  }

  coordinator = ChooseCoordinator(*this);
  if (!coordinator.node.empty()) nodes.insert(coordinator.node);
  const pb::SyncState* state = SyncOn(coordinator.node);
  if (state == nullptr || !state->has_roster()) return;
  roster = &state->roster();
  for (GroupScene& group : groups) {
    for (const pb::ReplicaState& replica : roster->replicas()) {
      if (replica.group() != group.spec.name) continue;
      group.replicas.push_back(&replica);
      group.joined += IsComplete(replica.rank_group()) ? 1 : 0;
      group.current += replica.version() != 0 && replica.version() == committed() ? 1 : 0;
      group.serving += IsServing(replica) ? 1 : 0;
    }
  }
}

const AgentSight* Scene::AgentOn(const std::string& node) const {
  const auto found = observed.agents.find(node);
  return found == observed.agents.end() ? nullptr : &found->second;
}

const pb::SyncState* Scene::SyncOn(const std::string& node) const {
  const AgentSight* agent = AgentOn(node);
  return agent != nullptr && agent->sync && agent->sync->uid() == resource.meta.uid ? &*agent->sync : nullptr;
}

uint64_t Scene::highest() const {
  return std::max<int64_t>(static_cast<int64_t>(committed()), kube::NumberAt(resource.status, "version"));
}

bool Scene::configuring() const {
  return std::ranges::any_of(nodes, [&](const std::string& node) {
    const AgentSight* agent = AgentOn(node);
    if (agent == nullptr || !agent->problem.empty()) return false;
    const pb::SyncState* state = SyncOn(node);
    return state == nullptr || state->revision() != resource.generation ||
           state->coordinator() != coordinator.named();
  });
}

std::string ReplicaName(const pb::ReplicaState& replica) {
  const pb::RankGroupState& ranks = replica.rank_group();
  std::vector<std::string> nodes;
  std::ranges::transform(ranks.nodes(), std::back_inserter(nodes), NodeOf);
  return absl::StrCat(
      Quoted(replica.group() + "/" + replica.name()), ranks.pod_names_size() == 1 ? " (pod " : " (pods ",
      Listed({ranks.pod_names().begin(), ranks.pod_names().end()}), " on ", Listed(nodes), ")");
}

}  // namespace weightsync
