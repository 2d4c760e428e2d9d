#include "operator/loop/controller.h"

#include "common/log.h"
#include "common/status.h"
#include "common/text.h"
#include "operator/loop/metrics.h"

namespace weightsync {
namespace {

constexpr int kWorkers = 4;
constexpr std::chrono::seconds kStatusTimeout(30);
constexpr std::chrono::seconds kRecheck(1);
// In the queue, for the agents' pods. A resource's key has a slash.
constexpr char kAgentsKey[] = "agents";

}  // namespace

Controller::Controller(kube::ApiClient& api, Counters& counters, Options options, uint64_t term)
    : api_(api),
      counters_(counters),
      options_(std::move(options)),
      pods_([this](const auto& before, const auto& after) { OnPod(before.get(), after.get()); }),
      resources_([this](const auto& before, const auto& after) { OnResource(before.get(), after.get()); }),
      recorder_(api, options_.identity, stop_),
      gatekeeper_(api, pods_, resources_, stop_),
      fleet_({options_.credentials, term, options_.agent_port, options_.lease / 3, options_.lease * 2,
              [this](const std::string& sync) { OnObserved(sync); }}),
      provisioner_(api, options_.claims, stop_, [this](const std::string& name) { OnClaim(name); }),
      pod_reflector_(api, "/api/v1/pods", "status.phase!=Succeeded,status.phase!=Failed", pods_, stop_),
      resource_reflector_(api, absl::StrCat("/apis/", kApiVersion, "/weightsyncs"), "", resources_, stop_),
      starter_([this] { Begin(); }) {}

Controller::~Controller() {
  stop_.Raise(absl::CancelledError("the term has ended."));
  starter_.join();
  queue_.Stop();
  gatekeeper_.Stop();
}

void Controller::Begin() {
  while (!pod_reflector_.synced() || !resource_reflector_.synced()) {
    if (!stop_.Sleep(std::chrono::milliseconds(20))) return;
  }
  if (!Handle(kAgentsKey).ok()) queue_.Add(kAgentsKey);
  for (const std::shared_ptr<const Resource>& resource : resources_.In("")) {
    if (resource->meta.deleting) continue;
    const Pods pods = pods_.In(resource->meta.name_space);
    fleet_.Assign(resource->meta.key(),
                  Reconcile(*resource, pods, Observe(*resource), absl::Now()).assignment);
  }
  fleet_.Start();
  queue_.Start(kWorkers, [this](const std::string& key) { return Handle(key); });
  gatekeeper_.Start();
  ready_ = true;
  Log(Level::kInfo, "reconciling",
      {{"resources", absl::StrCat(resources_.size())}, {"pods", absl::StrCat(pods_.size())}});
}

bool Controller::IsAgent(const Pod& pod) const {
  return pod.meta.name_space == options_.name_space && options_.agent_selector.Matches(pod.labels);
}

void Controller::OnPod(const Pod* before, const Pod* after) {
  if (after != nullptr) gatekeeper_.Check(*after);
  for (const Pod* pod : {before, after}) {
    if (pod == nullptr) continue;
    if (IsAgent(*pod)) queue_.Add(kAgentsKey);
    for (const std::shared_ptr<const Resource>& resource : resources_.In(pod->meta.name_space)) {
      if (resource->Selects(*pod) || resource->IsNamedBy(*pod)) queue_.Add(resource->meta.key());
    }
  }
}

void Controller::OnResource(const Resource* before, const Resource* after) {
  queue_.Add((after != nullptr ? after : before)->meta.key());
  if (before == nullptr ||
      (after != nullptr && after->meta == before->meta && after->generation == before->generation))
    return;
  for (const std::shared_ptr<const Pod>& pod : pods_.In(before->meta.name_space)) {
    if (before->Selects(*pod)) gatekeeper_.Check(*pod);
  }
}

void Controller::OnObserved(const std::string& sync) {
  if (!sync.empty()) return queue_.Add(sync);
  // Agents tend to come and go together.
  for (const std::shared_ptr<const Resource>& resource : resources_.In(""))
    queue_.Add(resource->meta.key(), std::chrono::milliseconds(200));
}

void Controller::OnClaim(const std::string& name_space) {
  for (const std::shared_ptr<const Resource>& resource : resources_.In(name_space))
    queue_.Add(resource->meta.key());
}

Observed Controller::Observe(const Resource& resource) const {
  Observed observed = fleet_.Observe(resource);
  observed.claim = provisioner_.StateOf(resource.meta.name_space);
  return observed;
}

absl::Status Controller::Handle(const std::string& key) {
  if (key == kAgentsKey) {
    Pods agents = pods_.In(options_.name_space);
    std::erase_if(agents, [&](const auto& pod) { return !IsAgent(*pod); });
    absl::Status status = fleet_.SetAgents(agents);
    if (!status.ok())
      LogSparingly(Level::kError, "cannot follow an agent", {{"cause", std::string(status.message())}});
    return status;
  }
  const std::shared_ptr<const Resource> resource = resources_.Find(key);
  if (resource == nullptr || resource->meta.deleting) {
    // There is no finalizer to hang on a dead agent. One that returns is told then.
    fleet_.Assign(key, std::nullopt);
    gatekeeper_.Set(key, {}, {});
    recorder_.Forget(key);
    return absl::OkStatus();
  }

  const Pods pods = pods_.In(resource->meta.name_space);
  Decision decision = Reconcile(*resource, pods, Observe(*resource), absl::Now());
  // The status goes first, so that the next leader finds the coordinator that the agents were given.
  absl::Status status = decision.status ? WriteStatus(resource, *decision.status) : absl::OkStatus();
  const bool outdated = absl::IsAborted(status) || absl::IsNotFound(status);
  counters_.Count(metric::kReconciles, {{"result", outdated          ? "outdated"
                                                   : !status.ok()    ? "failed"
                                                   : decision.status ? "written"
                                                                     : "unchanged"}});
  if (outdated || !stop_.status().ok()) return status;

  if (status.ok() || HostPortOf(decision.assignment.sync.coordinator()) ==
                         kube::TextAt(resource->status, "coordinator", "address"))
    fleet_.Assign(key, std::move(decision.assignment));
  gatekeeper_.Set(key, std::move(decision.gates), pods);
  if (decision.recheck) queue_.Add(key, kRecheck);
  if (!status.ok()) {
    LogSparingly(Level::kWarning, "cannot write the status",
                 {{"sync", key}, {"cause", std::string(status.message())}});
    return status;
  }
  for (const Event& event : decision.events) {
    Log(event.warning ? Level::kWarning : Level::kInfo, "event",
        {{"sync", key}, {"reason", event.reason}, {"note", event.note}});
    recorder_.Record(resource->meta, event);
  }
  return absl::OkStatus();
}

// The resource version makes it conditional. Helm does not upgrade CRDs, and an older one must not stop a
// sync, so the API server is left to drop the fields that it does not know.
absl::Status Controller::WriteStatus(const std::shared_ptr<const Resource>& resource,
                                     const kube::Json& status) {
  const Meta& meta = resource->meta;
  const kube::Json patch = {
      {{"op", "replace"}, {"path", "/metadata/resourceVersion"}, {"value", resource->resource_version}},
      {{"op", "add"}, {"path", "/status"}, {"value", status}}};
  const std::string path =
      absl::StrCat("/apis/", kApiVersion, "/namespaces/", kube::Escaped(meta.name_space), "/weightsyncs/",
                   kube::Escaped(meta.name), "/status?fieldManager=", kFieldManager);
  const absl::StatusOr<std::string> written =
      api_.Call({"PATCH", path, kube::Dumped(patch), "application/json-patch+json"},
                {Clock::now() + kStatusTimeout, stop_});
  if (!written.ok()) return written.status();
  const kube::Json stored = kube::Parsed(*written);
  if (kube::At(stored, "status") != status)
    LogSparingly(Level::kWarning, "the CRD is older than the operator, and drops part of the status", {});
  resources_.Replace(resource, stored);
  return absl::OkStatus();
}

void Controller::Collect(Scrape& scrape) const {
  scrape.Add(metric::kObjects, {{"kind", "WeightSync"}}, static_cast<double>(resources_.size()));
  scrape.Add(metric::kObjects, {{"kind", "Pod"}}, static_cast<double>(pods_.size()));
  scrape.Add(metric::kQueueDepth, {{"queue", "resources"}}, static_cast<double>(queue_.depth()));
  scrape.Add(metric::kQueueDepth, {{"queue", "gates"}}, static_cast<double>(gatekeeper_.depth()));
  fleet_.Collect(scrape);
}

}  // namespace weightsync
