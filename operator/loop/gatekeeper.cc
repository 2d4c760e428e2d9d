#include "operator/loop/gatekeeper.h"

#include "absl/strings/str_cat.h"
#include "common/log.h"

namespace weightsync {
namespace {

constexpr int kGateWriters = 4;
constexpr std::chrono::seconds kGateTimeout(30);

const Verdict* VerdictOn(const Pod& pod, const Gates& gates) {
  const auto found = gates.find(pod.meta.uid);
  return found == gates.end() ? nullptr : &found->second;
}

}  // namespace

void Gatekeeper::Start() {
  queue_.Start(kGateWriters, [this](const std::string& key) { return Write(key); });
}

void Gatekeeper::Set(const std::string& resource, Gates gates, const Pods& pods) {
  absl::MutexLock lock(&mutex_);
  Gates& known = gates_[resource];
  for (const std::shared_ptr<const Pod>& pod : pods) {
    const Verdict* before = VerdictOn(*pod, known);
    const Verdict* after = VerdictOn(*pod, gates);
    if (after != nullptr && (before == nullptr || *before != *after)) Check(*pod);
  }
  known = std::move(gates);
  if (known.empty()) gates_.erase(resource);
}

void Gatekeeper::Check(const Pod& pod) {
  if (pod.gate) queue_.Add(pod.meta.key());
}

std::optional<Verdict> Gatekeeper::Combine(const Pod& pod) const {
  std::optional<Verdict> combined =
      Verdict{"False", "NotSelected", "no WeightSync selects this pod for a rollout."};
  bool undecided = false;
  const std::vector<std::shared_ptr<const Resource>> resources = resources_.In(pod.meta.name_space);
  absl::MutexLock lock(&mutex_);
  for (const std::shared_ptr<const Resource>& resource : resources) {
    if (resource->meta.deleting || resource->GroupsOf(pod).empty()) continue;
    const auto gates = gates_.find(resource->meta.key());
    const Verdict* verdict = gates == gates_.end() ? nullptr : VerdictOn(pod, gates->second);
    if (verdict != nullptr && verdict->status != "True") return *verdict;
    if (verdict != nullptr) combined = *verdict;
    undecided |= verdict == nullptr;
  }
  return undecided ? std::nullopt : combined;
}

absl::Status Gatekeeper::Write(const std::string& key) {
  const std::shared_ptr<const Pod> pod = pods_.Find(key);
  if (pod == nullptr || !pod->gate) return absl::OkStatus();
  const std::optional<Verdict> verdict = Combine(*pod);
  if (!verdict || verdict == pod->gate) return absl::OkStatus();

  const kube::Json previous = {{"status", pod->gate->status}, {"lastTransitionTime", pod->gate_since}};
  // The UID cannot be changed, so a new pod of the same name refuses the patch.
  kube::Json patch = {{"metadata", {{"uid", pod->meta.uid}}}};
  patch["status"]["conditions"].push_back(MakeCondition(kGateType, *verdict, previous, absl::Now()));
  const std::string path =
      absl::StrCat("/api/v1/namespaces/", kube::Escaped(pod->meta.name_space), "/pods/",
                   kube::Escaped(pod->meta.name), "/status?fieldManager=", kFieldManager);
  const absl::StatusOr<std::string> written =
      api_.Call({"PATCH", path, kube::Dumped(patch), "application/strategic-merge-patch+json"},
                {Clock::now() + kGateTimeout, stop_});
  if (written.ok()) pods_.Replace(pod, kube::Parsed(*written));
  if (written.ok() || absl::IsNotFound(written.status()) || !stop_.status().ok()) return absl::OkStatus();
  LogSparingly(Level::kWarning, "cannot write a readiness gate",
               {{"pod", key}, {"cause", std::string(written.status().message())}});
  return written.status();
}

}  // namespace weightsync
