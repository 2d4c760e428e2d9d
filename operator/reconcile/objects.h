#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/kube/fields.h"
#include "common/spec.h"

namespace weightsync {

inline constexpr char kApiVersion[] = "weightsync.io/v1alpha1";
inline constexpr char kKind[] = "WeightSync";
inline constexpr char kGateType[] = "weightsync.io/current";
// On a pod, which the chart's admission policy then gives the socket and a token.
inline constexpr char kSyncLabel[] = "weightsync.io/sync";
// On a namespace, which the operator then gives the claim.
inline constexpr char kClientLabel[] = "weightsync.io/client";
inline constexpr char kSocketClaim[] = "weightsync-socket";
inline constexpr char kFieldManager[] = "weightsync-operator";

struct Meta {
  static Meta Read(const kube::Json& object);
  // "namespace/name", which for a resource is also the name of its sync.
  std::string key() const { return name_space + "/" + name; }
  bool operator==(const Meta&) const = default;

  std::string name_space;
  std::string name;
  std::string uid;
  bool deleting = false;
};

// A condition's value. A message says nothing that changes unless the state does, since each change is a
// write.
struct Verdict {
  bool operator==(const Verdict&) const = default;

  std::string status;  // "True", "False" or "Unknown".
  std::string reason;
  std::string message;
};

// The condition of that type in an object's status, or null.
const kube::Json& FindCondition(const kube::Json& status, const std::string& type);
// Its lastTransitionTime is `previous`'s, unless the status differs.
kube::Json MakeCondition(const std::string& type, const Verdict& verdict, const kube::Json& previous,
                         absl::Time now);
std::string Timestamp(absl::Time time);

// The little that is kept of each pod in the cluster.
struct Pod {
  static Pod Read(const kube::Json& object);
  bool operator==(const Pod&) const = default;

  Meta meta;
  PodLabels labels;
  std::string node;
  std::string ip;
  // Set if it lists the readiness gate; with no status if it has no such condition yet.
  std::optional<Verdict> gate;
  std::string gate_since;
  bool has_claim = false;
  // It has a token for the agent, and the claim or a host folder that may hold the socket.
  bool has_socket = true;
};
using Pods = std::vector<std::shared_ptr<const Pod>>;

struct Resource {
  static Resource Read(const kube::Json& object);
  bool operator==(const Resource& other) const {
    return meta == other.meta && resource_version == other.resource_version;
  }

  bool SelectsTrainer(const Pod& pod) const;
  std::vector<std::string> GroupsOf(const Pod& pod) const;
  bool Selects(const Pod& pod) const { return SelectsTrainer(pod) || !GroupsOf(pod).empty(); }
  bool IsNamedBy(const Pod& pod) const;

  Meta meta;
  std::string resource_version;
  int64_t generation = 0;
  std::string spec_text;
  // As much as could be read.
  Spec spec;
  // Why it cannot be carried out.
  std::string refusal;
  kube::Json status;
};

}  // namespace weightsync
