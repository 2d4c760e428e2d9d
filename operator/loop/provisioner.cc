#include "operator/loop/provisioner.h"

#include "absl/strings/str_cat.h"
#include "common/log.h"
#include "common/status.h"

namespace weightsync {
namespace {

constexpr std::chrono::seconds kRequestTimeout(30);
constexpr std::chrono::milliseconds kListPoll(200);
constexpr std::chrono::seconds kBindingPoll(2);
constexpr char kVolumes[] = "/api/v1/persistentvolumes";
// The chart looks for it too, and leaves such a namespace to the operator.
constexpr char kProvisionedLabel[] = "weightsync.io/provisioned";

std::string VolumeName(const std::string& name_space) { return absl::StrCat(kSocketClaim, "-", name_space); }

std::string ClaimsOf(const std::string& name_space) {
  return "/api/v1/namespaces/" + kube::Escaped(name_space) + "/persistentvolumeclaims";
}

// These two are as charts/weightsync/templates/socket.yaml has them.
kube::Json Provisioned(const std::string& name, const char* spec) {
  const kube::Json labels = {{"app.kubernetes.io/name", "weightsync"}, {kProvisionedLabel, "true"}};
  // If these replace the chart's own, its next upgrade would otherwise delete them under running pods.
  const kube::Json annotations = {{"helm.sh/resource-policy", "keep"}};
  return {{"metadata", {{"name", name}, {"labels", labels}, {"annotations", annotations}}},
          {"spec", kube::Parsed(spec)}};
}
constexpr char kClaimSpec[] =
    R"({"accessModes": ["ReadOnlyMany"], "storageClassName": "", "resources": {"requests": {"storage": "1Mi"}}})";
constexpr char kVolumeSpec[] =
    R"({"accessModes": ["ReadOnlyMany"], "capacity": {"storage": "1Mi"}, "persistentVolumeReclaimPolicy": "Retain"})";

}  // namespace

Provisioner::Namespace Provisioner::Namespace::Read(const kube::Json& object) {
  return {Meta::Read(object), kube::TextAt(object, "metadata", "labels", kClientLabel) == "true"};
}

Provisioner::Claim Provisioner::Claim::Read(const kube::Json& object) {
  return {Meta::Read(object), kube::TextAt(object, "status", "phase") == "Bound",
          kube::At(object, "metadata", "labels").contains(kProvisionedLabel)};
}

Provisioner::Provisioner(kube::ApiClient& api, Options options, Interrupt& stop, Listener listener)
    : api_(api),
      options_(std::move(options)),
      stop_(stop),
      listener_(std::move(listener)),
      namespaces_(
          [this](const auto& before, const auto& after) { queue_.Add((after ? after : before)->meta.name); }),
      claims_([this](const auto& before, const auto& after) {
        queue_.Add((after ? after : before)->meta.name_space);
      }) {
  if (options_.socket_dir.empty()) return;
  namespace_reflector_.emplace(api, "/api/v1/namespaces", "", namespaces_, stop);
  claim_reflector_.emplace(api, "/api/v1/persistentvolumeclaims",
                           absl::StrCat("metadata.name=", kSocketClaim), claims_, stop);
  queue_.Start(1, [this](const std::string& name) {
    absl::Status status = Handle(name);
    if (!status.ok() && stop_.status().ok()) {
      LogSparingly(Level::kWarning, "cannot provide the socket's claim",
                   {{"namespace", name}, {"cause", std::string(status.message())}});
    }
    return status;
  });
}

bool Provisioner::synced() const {
  return namespace_reflector_ && namespace_reflector_->synced() && claim_reflector_ &&
         claim_reflector_->synced();
}

bool Provisioner::IsClient(const Namespace& name_space) const {
  return name_space.labelled || options_.client_namespaces.contains(name_space.meta.name);
}

ClaimState Provisioner::StateOf(const std::string& name_space) const {
  const std::shared_ptr<const Claim> claim = claims_.Find(name_space + "/" + kSocketClaim);
  if (!synced() || (claim != nullptr && claim->bound && !claim->meta.deleting)) return ClaimState::kBound;
  const std::shared_ptr<const Namespace> known = namespaces_.Find("/" + name_space);
  if (known != nullptr && !IsClient(*known)) return ClaimState::kNotAllowed;
  return claim != nullptr && claim->meta.deleting ? ClaimState::kDeleting : ClaimState::kAwaited;
}

absl::Status Provisioner::Handle(const std::string& name) {
  if (!synced()) return queue_.Add(name, kListPoll), absl::OkStatus();
  listener_(name);
  const std::shared_ptr<const Namespace> name_space = namespaces_.Find("/" + name);
  const std::shared_ptr<const Claim> claim = claims_.Find(name + "/" + kSocketClaim);
  if (name_space == nullptr || name_space->meta.deleting || (claim != nullptr && claim->meta.deleting))
    return absl::OkStatus();
  if (!IsClient(*name_space))
    return claim != nullptr && claim->provisioned ? Withdraw(name) : absl::OkStatus();
  if (claim == nullptr) return CreateClaim(name);
  if (claim->bound) return absl::OkStatus();
  queue_.Add(name, kBindingPoll);  // Volumes are not watched, and this one may be on its way out.
  return BindVolume(name_space->meta, claim->meta);
}

absl::Status Provisioner::CreateClaim(const std::string& name_space) {
  kube::Json claim = Provisioned(kSocketClaim, kClaimSpec);
  claim["spec"]["volumeName"] = VolumeName(name_space);
  const absl::Status created = Call({"POST", ClaimsOf(name_space), kube::Dumped(claim)});
  return absl::IsAborted(created) ? absl::OkStatus() : created;
}

absl::Status Provisioner::BindVolume(const Meta& name_space, const Meta& claim) {
  const kube::Json reference = {{"namespace", claim.name_space}, {"name", claim.name}, {"uid", claim.uid}};
  const std::string path = absl::StrCat(kVolumes, "/", VolumeName(name_space.name));
  const absl::StatusOr<std::string> present =
      api_.Call({"GET", path}, {Clock::now() + kRequestTimeout, stop_});
  if (present.ok()) {
    // Bound again, a volume that is being deleted would never go.
    if (Meta::Read(kube::Parsed(*present)).deleting) return absl::OkStatus();
    // A volume outlasts a namespace that is made again, and would wait for ever for the old claim's UID.
    const kube::Json patch = {{"spec", {{"claimRef", reference}}}};
    return Call({"PATCH", path, kube::Dumped(patch), "application/merge-patch+json"});
  }
  if (!absl::IsNotFound(present.status())) return present.status();

  kube::Json volume = Provisioned(VolumeName(name_space.name), kVolumeSpec);
  volume["metadata"]["ownerReferences"].push_back(
      {{"apiVersion", "v1"}, {"kind", "Namespace"}, {"name", name_space.name}, {"uid", name_space.uid}});
  volume["spec"]["claimRef"] = reference;
  volume["spec"]["hostPath"] = {{"path", options_.socket_dir}, {"type", "DirectoryOrCreate"}};
  return Call({"POST", kVolumes, kube::Dumped(volume)});
}

// Kubernetes keeps both while a pod mounts the claim, and starts no new pod with it.
absl::Status Provisioner::Withdraw(const std::string& name_space) {
  for (const std::string& path : {absl::StrCat(kVolumes, "/", VolumeName(name_space)),
                                  absl::StrCat(ClaimsOf(name_space), "/", kSocketClaim)}) {
    if (absl::Status status = Call({"DELETE", path}); !status.ok() && !absl::IsNotFound(status))
      return status;
  }
  return absl::OkStatus();
}

absl::Status Provisioner::Call(const kube::Request& request) {
  return api_.Call(request, {Clock::now() + kRequestTimeout, stop_}).status();
}

}  // namespace weightsync
