#include "operator/loop/fleet.h"

#include "common/endpoint.h"
#include "operator/loop/metrics.h"

namespace weightsync {

namespace {

// Whether agents would be told the same. The spec follows from the revision.
bool SameOrders(const Assignment& a, const Assignment& b) {
  const auto same_roles = [](const auto& x, const auto& y) {
    return x.first == y.first && x.second.SerializeAsString() == y.second.SerializeAsString();
  };
  const auto same_pods = [&](const auto& x, const auto& y) {
    return x.first == y.first && std::ranges::equal(x.second, y.second, same_roles);
  };
  return a.sync.uid() == b.sync.uid() && a.sync.revision() == b.sync.revision() &&
         a.sync.coordinator() == b.sync.coordinator() && std::ranges::equal(a.nodes, b.nodes, same_pods);
}

}  // namespace

Fleet::Fleet(const Options& options)
    : options_(options),
      generation_(options.term),
      line_options_{options.credentials, [this] { return ++generation_; }, options.patience,
                    [this](const std::string& node, const pb::Observation& seen) {
                      absl::ReaderMutexLock lock(&mutex_);
                      return started_ ? std::optional(ConfigurationFor(node, assignments_, seen))
                                      : std::nullopt;
                    },
                    options.changed} {}

Fleet::~Fleet() { SetAgents({}).IgnoreError(); }

absl::Status Fleet::SetAgents(const Pods& agents) {
  // While one pod replaces another, a node has both.
  std::map<std::string, const Pod*> chosen;
  const auto merit = [](const Pod& pod) { return std::pair(!pod.ip.empty(), !pod.meta.deleting); };
  for (const std::shared_ptr<const Pod>& pod : agents) {
    if (pod->node.empty()) continue;
    const Pod*& best = chosen[pod->node];
    if (best == nullptr || merit(*pod) > merit(*best)) best = pod.get();
  }

  decltype(lines_) ended;  // Their threads take the lock, so they are joined without it.
  absl::ReleasableMutexLock lock(&mutex_);
  ended.swap(lines_);
  absl::Status status;
  bool changed = ended.size() != chosen.size();
  for (const auto& [node, pod] : chosen) {
    const std::string address = pod->ip.empty() ? "" : HostPort{pod->ip, options_.port}.ToString();
    const auto known = ended.find(node);
    if (known != ended.end() && (known->second ? known->second->address() : "") == address) {
      lines_.insert(ended.extract(known));
      continue;
    }
    changed = true;
    auto line = address.empty() ? nullptr : std::make_unique<AgentLine>(line_options_, node, address);
    const absl::Status started = line != nullptr ? line->Start() : absl::OkStatus();
    lines_[node] = started.ok() ? std::move(line) : nullptr;
    status.Update(started);
  }
  std::erase_if(departed_,
                [&](const auto& entry) { return Clock::now() - entry.second > options_.failover; });
  for (const auto& [node, line] : ended) {
    if (line == nullptr) continue;
    line->Close();
    if (const std::optional<Time> heard = line->last_heard()) departed_[node] = *heard;
  }
  lock.Release();
  if (changed) options_.changed("");
  return status;
}

void Fleet::Poke(const Assignment& assignment) {
  for (const auto& [node, pods] : assignment.nodes) {
    if (const auto found = lines_.find(node); found != lines_.end() && found->second) found->second->Poke();
  }
}

void Fleet::Assign(const std::string& sync, std::optional<Assignment> assignment) {
  absl::MutexLock lock(&mutex_);
  const auto before = assignments_.extract(sync);
  // A poke is answered by an observation, which may lead here again.
  if (!before || !assignment || !SameOrders(before.mapped(), *assignment)) {
    if (before) Poke(before.mapped());
    if (assignment) Poke(*assignment);
  }
  if (assignment) assignments_[sync] = *std::move(assignment);
}

void Fleet::Start() {
  absl::MutexLock lock(&mutex_);
  started_ = Clock::now();
  for (const auto& [node, line] : lines_) {
    if (line != nullptr) line->Poke();
  }
}

Observed Fleet::Observe(const Resource& resource) const {
  Observed observed;
  const std::string sync = resource.meta.key();
  const std::string coordinator = kube::TextAt(resource.status, "coordinator", "node");
  absl::ReaderMutexLock lock(&mutex_);
  const auto departed = departed_.find(coordinator);
  Time heard = departed != departed_.end() ? departed->second : started_.value_or(Clock::now());
  for (const auto& [node, line] : lines_) {
    const AgentSight& sight = observed.agents[node] =
        line != nullptr ? line->Sight(sync) : AgentSight{.problem = "the agent's pod has not started."};
    if (node != coordinator || line == nullptr) continue;
    heard = sight.answering ? Clock::now() : std::max(heard, line->last_heard().value_or(heard));
  }
  observed.coordinator_lost = Clock::now() - heard > options_.failover;
  return observed;
}

void Fleet::Collect(Scrape& scrape) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto answering = std::ranges::count_if(
      lines_, [](const auto& entry) { return entry.second != nullptr && entry.second->Sight("").answering; });
  scrape.Add(metric::kAgents, {{"state", "answering"}}, static_cast<double>(answering));
  scrape.Add(metric::kAgents, {{"state", "silent"}}, static_cast<double>(std::ssize(lines_) - answering));
}

}  // namespace weightsync
