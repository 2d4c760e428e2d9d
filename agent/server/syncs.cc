#include "agent/server/syncs.h"

#include <spdlog/spdlog.h>

#include "common/protocol.h"
#include "common/text.h"

namespace weightsync {

absl::StatusOr<std::map<std::string, Spec>> ParseSyncs(const pb::Configuration& configuration) {
  std::map<std::string, Spec> specs;
  for (const auto& [name, sync] : configuration.syncs()) {
    if (name.empty() || name.size() > kMaxName)
      return SpecError("a sync's name must have 1 to ", kMaxName, " bytes.");
    absl::StatusOr<Spec> spec = ParseSpec(sync.spec());
    const absl::Status status = spec.ok() ? CheckSupported(*spec) : spec.status();
    if (!status.ok()) return Prefixed("sync " + Quoted(name), status);
    if (sync.coordinator().empty() || configuration.node().empty()) {
      return SpecError("sync ", Quoted(name), " needs the addresses of this node and of its coordinator.");
    }
    specs[name] = *std::move(spec);
  }
  return specs;
}

void Syncs::Sync::Close(const absl::Status& cause) const {
  node->Close(cause);
  if (coordinator != nullptr) coordinator->Close();
}

absl::Status Syncs::Configure(const pb::Configuration& configuration) {
  const absl::StatusOr<std::map<std::string, Spec>> specs = ParseSyncs(configuration);
  if (!specs.ok()) return specs.status();
  std::vector<Sync> ended;  // Destroyed after the lock is released.
  absl::MutexLock lock(&mutex_);
  if (closed_) return Unavailable("it is shutting down.");
  if (const uint64_t present = state_.configuration().generation(); configuration.generation() < present) {
    return SpecError("configuration ", configuration.generation(), " is older than the agent's, ", present,
                     ".");
  }
  RETURN_IF_ERROR(state_.Save(configuration));
  configured_ = true;

  std::erase_if(syncs_, [&](const auto& entry) {
    const auto& [name, sync] = entry;
    const auto next = configuration.syncs().find(name);
    const bool deleted = next == configuration.syncs().end();
    if (!deleted && sync.node->address() == configuration.node() &&
        sync.node->link().coordinator() == next->second.coordinator()) {
      return false;
    }
    sync.Close(
        Unavailable("sync ", Quoted(name), deleted ? " was deleted." : " has moved to another coordinator."));
    services_.ledger.SetLimit(name, std::nullopt);
    ended.push_back(sync);
    return true;
  });
  for (const auto& [name, spec] : *specs) {
    Sync& sync = syncs_[name];
    if (sync.node == nullptr) {
      const std::string& coordinator = configuration.syncs().at(name).coordinator();
      if (coordinator == configuration.node()) sync.coordinator = std::make_shared<CoordinatorHost>(spec);
      sync.node = std::make_shared<Node>(services_, name, configuration.node(), coordinator, spec);
    } else {
      sync.node->SetSpec(spec);
      if (sync.coordinator != nullptr) sync.coordinator->SetSpec(spec);
    }
  }
  spdlog::info("configured with {} at generation {}", Counted(std::ssize(syncs_), "sync"),
               configuration.generation());
  return absl::OkStatus();
}

void Syncs::Close() {
  std::map<std::string, Sync> ended;
  absl::MutexLock lock(&mutex_);
  closed_ = true;
  ended.swap(syncs_);
  for (const auto& [name, sync] : ended) sync.Close(Unavailable("the agent is shutting down."));
}

bool Syncs::ready() const {
  absl::MutexLock lock(&mutex_);
  return configured_ && !closed_;
}

absl::StatusOr<std::shared_ptr<Node>> Syncs::FindNode(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  if (const auto found = syncs_.find(sync); found != syncs_.end()) return found->second.node;
  if (closed_ || !configured_)
    return Unavailable(closed_ ? "the agent is shutting down." : "the agent has not been configured yet.");
  std::vector<std::string> names;
  for (const auto& [name, known] : syncs_) names.push_back(Quoted(name));
  return SpecError("the agent has no sync ", Quoted(sync.substr(0, kMaxName)), "; it has ",
                   names.empty() ? "none" : Listed(names), ".");
}

absl::StatusOr<std::shared_ptr<CoordinatorHost>> Syncs::FindCoordinator(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  const auto found = syncs_.find(sync);
  if (found != syncs_.end() && found->second.coordinator != nullptr) return found->second.coordinator;
  return Unavailable("it does not coordinate sync ", Quoted(sync.substr(0, kMaxName)), ".");
}

void Syncs::Collect(Scrape& scrape) const {
  mutex_.Lock();
  const std::map<std::string, Sync> syncs = syncs_;
  mutex_.Unlock();
  for (const auto& [name, sync] : syncs) {
    // The coordinator goes first: it knows of all a replica's ranks, and the node only of its own.
    if (sync.coordinator != nullptr) sync.coordinator->Collect(name, scrape);
    sync.node->Collect(scrape);
  }
}

}  // namespace weightsync
