// The resource's status.

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "operator/reconcile/scene.h"

namespace weightsync {
namespace {

using kube::At;
using kube::Json;

constexpr size_t kMaxMessage = 2000;
constexpr size_t kObstaclesShown = 3;

Verdict Obstructed(const char* status, const std::vector<Obstacle>& obstacles) {
  // Each state that keeps a resource from being ready has an obstacle, and a test holds them to that.
  if (obstacles.empty()) return {status, "Unexplained", ""};
  std::string message = obstacles.front().message;
  for (size_t i = 1; i < std::min(obstacles.size(), kObstaclesShown); ++i)
    absl::StrAppend(&message, message.ends_with('.') ? "" : ".", " Also, ", obstacles[i].message);
  if (obstacles.size() > kObstaclesShown)
    absl::StrAppend(&message, " And ", obstacles.size() - kObstaclesShown, " more.");
  return {status, obstacles.front().reason, message};
}

Verdict JudgeReady(const Scene& scene, const std::vector<Obstacle>& obstacles) {
  const bool refused = !obstacles.empty() && obstacles.front().reason == "SpecRefused";
  const bool served = std::ranges::all_of(
      scene.groups, [](const GroupScene& group) { return group.serving >= group.spec.min_replicas; });
  if (refused || scene.committed() == 0 || !served) return Obstructed("False", obstacles);
  std::vector<const Pod*> pods;
  for (const GroupScene& group : scene.groups) pods.insert(pods.end(), group.pods.begin(), group.pods.end());
  const std::string left_out = WithoutSocket(scene, pods);
  return {"True", "Current",
          absl::StrCat("every group has minReplicas that keep up with the trainer.",
                       left_out.empty() ? "" : " But ", left_out)};
}

// Before the first version, waiting is how every sync starts.
Verdict JudgeDegraded(const Scene& scene, const std::vector<Obstacle>& obstacles) {
  if (scene.highest() == 0) return {"False", "NotStarted", "no version has been published."};
  return obstacles.empty() ? Verdict{"False", "Healthy", ""} : Obstructed("True", obstacles);
}

Verdict JudgeVerified(const Scene& scene, const Json& check) {
  for (const GroupScene& group : scene.groups) {
    for (const pb::ReplicaState* replica : group.replicas) {
      if (replica->check_failed() && kube::TextAt(check, "result") != "Failed")
        return {"False", "Failed",
                "replica " + ReplicaName(*replica) + " failed verification, and has not passed since."};
    }
  }
  const std::string result = kube::TextAt(check, "result");
  if (result == "Failed") return {"False", result, kube::TextAt(check, "message")};
  if (scene.resource.spec.verify_every == 0) return {"Unknown", "Disabled", "spec.checker.verifyEvery is 0."};
  if (result.empty()) return {"Unknown", "NotChecked", "no replica has been read back yet."};
  if (result == "Repaired") return {"True", result, kube::TextAt(check, "message")};
  return {"True", result, "the last replica to be read back matched the trainer's fingerprints."};
}

Verdict JudgeMemory(const Scene& scene) {
  for (const auto& [node, agent] : scene.observed.agents) {
    if (const pb::SyncState* state = scene.SyncOn(node); state != nullptr && !state->pressure().empty())
      return {"True", "GrantRefused", absl::StrCat("on node ", node, ", ", state->pressure())};
  }
  return {"False", "WithinLimit", ""};
}

Verdict JudgeFallback(const Scene& scene) {
  for (const auto& [node, agent] : scene.observed.agents) {
    if (const pb::SyncState* state = scene.SyncOn(node); state != nullptr && !state->fallback().empty())
      return {"True", "ThroughHost", absl::StrCat("on node ", node, ": ", state->fallback())};
  }
  return {"False", "NoFallback", ""};
}

// Something that the coordinator says of the last versions, and that holds none up.
Verdict JudgeRemark(const Scene& scene, const std::string& remark, const char* present, const char* absent) {
  if (scene.roster == nullptr) return {"Unknown", "NoCoordinator", ""};
  return remark.empty() ? Verdict{"False", absent, ""} : Verdict{"True", present, remark};
}

void AddCounts(const Scene& scene, Json& status) {
  // With a coordinator that is silent, the counts are unknown and not zero.
  const bool known = scene.roster != nullptr || scene.coordinator.node.empty();
  const pb::RankGroupState& trainer =
      (scene.roster != nullptr ? *scene.roster : pb::Roster::default_instance()).trainer();
  status["trainer"]["pods"] = scene.trainers.size();
  if (known) status["trainer"].update({{"ranks", trainer.ranks()}, {"worldSize", trainer.world_size()}});
  int64_t joined = 0;
  int64_t current = 0;
  int64_t serving = 0;
  for (const GroupScene& group : scene.groups) {
    Json counts = {{"name", group.spec.name}, {"pods", group.pods.size()}};
    if (known) counts.update({{"joined", group.joined}, {"current", group.current}});
    status["rollouts"].push_back(std::move(counts));
    joined += group.joined;
    current += group.current;
    serving += group.serving;
  }
  if (!known) return;
  status["replicas"] = absl::StrCat(current, "/", joined);
  status["readyReplicas"] = absl::StrCat(serving, "/", joined);
}

void AddMemory(const Scene& scene, Json& status) {
  int64_t total = 0;
  int64_t most = -1;
  for (const auto& [node, agent] : scene.observed.agents) {
    const pb::SyncState* state = scene.SyncOn(node);
    if (state == nullptr) continue;
    total += state->host_memory();
    if (state->host_memory() <= most) continue;
    most = state->host_memory();
    status["hostMemory"] = {
        {"fullestNode", node}, {"fullestNodeBytes", most}, {"limitBytes", state->host_memory_limit()}};
  }
  status["hostMemory"]["bytes"] = total;
}

Json CheckStatus(const pb::LastCheck& check) {
  constexpr const char* kResults[] = {"Passed", "Repaired", "Failed", "Unproven", "Skipped"};
  Json status = {
      {"version", check.version()},
      {"result", pb::LastCheck::Result_IsValid(check.result()) ? kResults[check.result()] : "Failed"},
      {"replica", check.replica()},
      {"time", Timestamp(absl::FromUnixMicros(check.unix_micros()))}};
  if (!check.message().empty()) status["message"] = Clipped(check.message(), kMaxMessage);
  return status;
}

// What has happened stays on record when the coordinator that saw it is gone.
void AddHistory(const Scene& scene, Json& status) {
  for (const char* field : {"lastUpdate", "lastCheck", "lastAudit", "repairs"}) {
    if (const Json& kept = At(scene.resource.status, field); !kept.is_null()) status[field] = kept;
  }
  status["version"] = scene.highest();
  if (scene.roster == nullptr) return;
  status["repairs"] = scene.roster->repairs();
  if (scene.roster->has_last_update()) {
    const pb::LastUpdate& update = scene.roster->last_update();
    Json& last = status["lastUpdate"] = {{"version", update.version()},
                                         {"mode", update.delta() ? "Delta" : "Full"},
                                         {"wireBytes", update.wire_bytes()},
                                         {"time", Timestamp(absl::FromUnixMicros(update.unix_micros()))}};
    if (update.has_step()) last["step"] = update.step();
    if (!update.reason().empty()) last["reason"] = Clipped(update.reason(), kMaxMessage);
  }
  if (scene.roster->has_last_check()) status["lastCheck"] = CheckStatus(scene.roster->last_check());
  if (scene.roster->has_last_audit()) status["lastAudit"] = CheckStatus(scene.roster->last_audit());
}

}  // namespace

Json MakeStatus(const Scene& scene, absl::Time now) {
  Json status = {{"observedGeneration", scene.resource.generation}};
  if (!scene.coordinator.node.empty())
    status["coordinator"] = {{"node", scene.coordinator.node}, {"address", scene.coordinator.address}};
  AddCounts(scene, status);
  AddMemory(scene, status);
  AddHistory(scene, status);

  const std::vector<Obstacle> obstacles = FindObstacles(scene);
  const pb::Roster& roster = scene.roster != nullptr ? *scene.roster : pb::Roster::default_instance();
  std::pair<const char*, Verdict> verdicts[] = {
      {"Ready", JudgeReady(scene, obstacles)},
      {"Verified", JudgeVerified(scene, At(status, "lastCheck"))},
      {"MemoryPressure", JudgeMemory(scene)},
      {"GpuFallback", JudgeFallback(scene)},
      {"CopiesDiffer", JudgeRemark(scene, roster.copies_differ(), "LowestRankSent", "CopiesAgree")},
      {"DetectorFallback", JudgeRemark(scene, roster.detector_fallback(), "SentWhole", "NoFallback")},
      {"Degraded", JudgeDegraded(scene, obstacles)}};
  for (auto& [type, verdict] : verdicts) {
    verdict.message = Clipped(verdict.message, kMaxMessage);
    Json condition = MakeCondition(type, verdict, FindCondition(scene.resource.status, type), now);
    condition["observedGeneration"] = scene.resource.generation;
    status["conditions"].push_back(std::move(condition));
  }
  return status;
}

}  // namespace weightsync
