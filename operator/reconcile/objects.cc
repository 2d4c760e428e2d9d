#include "operator/reconcile/objects.h"

#include "common/protocol.h"

namespace weightsync {

using kube::At;
using kube::Json;
using kube::TextAt;

Meta Meta::Read(const Json& object) {
  const Json& metadata = At(object, "metadata");
  return {TextAt(metadata, "namespace"), TextAt(metadata, "name"), TextAt(metadata, "uid"),
          !TextAt(metadata, "deletionTimestamp").empty()};
}

const Json& FindCondition(const Json& status, const std::string& type) {
  for (const Json& condition : At(status, "conditions")) {
    if (TextAt(condition, "type") == type) return condition;
  }
  return kube::Absent();
}

std::string Timestamp(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", time, absl::UTCTimeZone());
}

Json MakeCondition(const std::string& type, const Verdict& verdict, const Json& previous, absl::Time now) {
  const std::string since = TextAt(previous, "lastTransitionTime");
  const bool same = TextAt(previous, "status") == verdict.status && !since.empty();
  return {{"type", type},
          {"status", verdict.status},
          {"reason", verdict.reason},
          {"message", verdict.message},
          {"lastTransitionTime", same ? since : Timestamp(now)}};
}

Pod Pod::Read(const Json& object) {
  Pod pod{.meta = Meta::Read(object),
          .node = TextAt(object, "spec", "nodeName"),
          .ip = TextAt(object, "status", "podIP")};
  const Json& labels = At(object, "metadata", "labels");
  pod.labels.reserve(labels.size());
  for (const auto& [key, value] : labels.items()) pod.labels.emplace_back(key, TextAt(value));
  for (const Json& gate : At(object, "spec", "readinessGates")) {
    if (TextAt(gate, "conditionType") != kGateType) continue;
    const Json& condition = FindCondition(At(object, "status"), kGateType);
    pod.gate =
        Verdict{TextAt(condition, "status"), TextAt(condition, "reason"), TextAt(condition, "message")};
    pod.gate_since = TextAt(condition, "lastTransitionTime");
  }
  bool has_host_path = false;
  bool has_token = false;
  for (const Json& volume : At(object, "spec", "volumes")) {
    pod.has_claim |= TextAt(volume, "persistentVolumeClaim", "claimName") == kSocketClaim;
    has_host_path |= volume.contains("hostPath");
    for (const Json& source : At(volume, "projected", "sources"))
      has_token |= TextAt(source, "serviceAccountToken", "audience") == kTokenAudience;
  }
  pod.has_socket = has_token && (pod.has_claim || has_host_path);
  return pod;
}

Resource Resource::Read(const Json& object) {
  Resource resource{.meta = Meta::Read(object),
                    .resource_version = TextAt(object, "metadata", "resourceVersion"),
                    .generation = kube::NumberAt(object, "metadata", "generation"),
                    .spec_text = kube::Dumped(At(object, "spec"))};
  resource.status = At(object, "status");
  resource.refusal = std::string(ReadSpec(resource.spec_text, resource.spec).message());
  return resource;
}

bool Resource::SelectsTrainer(const Pod& pod) const {
  return pod.meta.name_space == meta.name_space && spec.trainer_selector &&
         spec.trainer_selector->Matches(pod.labels);
}

bool Resource::IsNamedBy(const Pod& pod) const {
  return pod.meta.name_space == meta.name_space && std::ranges::any_of(pod.labels, [&](const auto& label) {
           return label.first == kSyncLabel && label.second == meta.name;
         });
}

std::vector<std::string> Resource::GroupsOf(const Pod& pod) const {
  std::vector<std::string> groups;
  for (const Spec::Group& group : spec.groups) {
    if (pod.meta.name_space == meta.name_space && group.selector && group.selector->Matches(pod.labels))
      groups.push_back(group.name);
  }
  return groups;
}

}  // namespace weightsync
