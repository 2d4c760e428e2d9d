#include "agent/server/syncs.h"

#include "agent/plan/piece.h"
#include "agent/server/configuration.h"
#include "common/log.h"
#include "common/protocol.h"
#include "common/text.h"

namespace weightsync::server {

void Syncs::Sync::Close(const absl::Status& cause) const {
  if (node != nullptr) node->Close(cause);
  if (coordinator != nullptr) coordinator->Close();
}

absl::Status Syncs::Configure(const pb::Configuration& request) {
  std::vector<Sync> ended;  // Destroyed after the lock is released.
  absl::MutexLock lock(&mutex_);
  if (closed_) return Unavailable("it is shutting down.");
  ASSIGN_OR_RETURN(Resolved resolved, Resolve(state_.configuration(), request));
  const pb::Configuration& next = resolved.configuration;
  // A full disk must not leave this node on another configuration than its peers.
  if (const absl::Status saved = state_.Save(next); !saved.ok())
    Log(Level::kError, "cannot save the configuration", {{"cause", std::string(saved.message())}});

  std::erase_if(syncs_, [&](const auto& entry) {
    const auto& [name, sync] = entry;
    const auto found = next.syncs().find(name);
    const bool deleted = found == next.syncs().end() || found->second.uid() != sync.state.uid();
    if (!deleted && address_ == next.node()) return false;
    sync.Close(Unavailable("sync ", Quoted(name),
                           deleted ? " was deleted from this node." : " has moved to another address."));
    services_.ledger.Forget(name);
    ended.push_back(sync);
    return true;
  });
  generation_ = next.generation();
  address_ = next.node();
  absl::Status started;
  for (const auto& [name, given] : next.syncs()) {
    pb::SyncState& state = syncs_[name].state;
    state.set_uid(given.uid());
    state.set_revision(given.revision());
    state.set_coordinator(given.coordinator());
    state.set_spec_hash(plan::HashText(given.spec()));
    state.set_refusal(resolved.refusals[name]);
    state.set_needed(!given.pods().empty());
    if (const auto spec = resolved.specs.find(name); spec != resolved.specs.end())
      started.Update(Run(name, spec->second, ended));
  }
  roles_.Set(next);
  Log(Level::kInfo, "configured",
      {{"syncs", absl::StrCat(syncs_.size())}, {"generation", absl::StrCat(generation_)}});
  if (!started.ok()) generation_ = 0;  // So that it is configured again.
  return started;
}

absl::Status Syncs::Run(const std::string& name, const Spec& spec, std::vector<Sync>& ended) {
  Sync& sync = syncs_[name];
  const std::string& coordinator = sync.state.coordinator();
  if (sync.coordinator != nullptr && coordinator != address_) {
    sync.coordinator->Close();
    ended.push_back({.coordinator = std::move(sync.coordinator)});
  } else if (sync.coordinator != nullptr) {
    sync.coordinator->SetSpec(spec);
  } else if (coordinator == address_) {
    ASSIGN_OR_RETURN(sync.coordinator, CoordinatorHost::Start({services_.ledger, name}, spec));
  }
  if (sync.node == nullptr)
    sync.node = std::make_shared<node::Node>(services_, name, address_, coordinator, spec);
  sync.node->SetSpec(spec);
  sync.node->coordinator().SetAddress(coordinator);
  absl::Status closed = sync.node->coordinator().closed();
  if (!closed.ok()) ended.push_back({.node = std::move(sync.node)});
  return closed;
}

void Syncs::Close() {
  std::map<std::string, Sync> ended;
  absl::MutexLock lock(&mutex_);
  closed_ = true;
  ended.swap(syncs_);
  for (const auto& [name, sync] : ended) sync.Close(Unavailable("the agent is shutting down."));
}

absl::StatusOr<std::shared_ptr<node::Node>> Syncs::FindNode(const std::string& sync) const {
  if (sync.size() > kMaxSyncName)
    return SpecError("a sync's name has ", sync.size(), " bytes; the limit is ", kMaxSyncName, ".");
  absl::MutexLock lock(&mutex_);
  if (const auto found = syncs_.find(sync); found != syncs_.end()) {
    if (found->second.node != nullptr) return found->second.node;
    if (found->second.state.refusal().empty())
      return Unavailable("the agent could not start a thread for sync ", Quoted(sync), ".");
    return SpecError("sync ", Quoted(sync), ": ", found->second.state.refusal());
  }
  if (closed_ || address_.empty())
    return Unavailable(closed_ ? "the agent is shutting down." : "the agent has not been configured yet.");
  // The names of resources are for their own namespaces to know.
  std::vector<std::string> names;
  for (const auto& [name, known] : syncs_) {
    if (known.state.uid().empty()) names.push_back(Quoted(name));
  }
  return SpecError("the agent has no sync ", Quoted(sync),
                   names.size() < syncs_.size() ? "" : "; it has " + (names.empty() ? "none" : Listed(names)),
                   ".");
}

absl::StatusOr<std::shared_ptr<CoordinatorHost>> Syncs::FindCoordinator(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  const auto found = syncs_.find(sync);
  if (found != syncs_.end() && found->second.coordinator != nullptr) return found->second.coordinator;
  return Unavailable("it does not coordinate sync ", Quoted(Clipped(sync, kMaxSyncName)), ".");
}

std::string Syncs::UidOf(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  const auto found = syncs_.find(sync);
  return found == syncs_.end() ? "" : found->second.state.uid();
}

void Syncs::NoteJoin(const std::string& sync, const absl::Status& result) {
  absl::MutexLock lock(&mutex_);
  if (const auto found = syncs_.find(sync); found != syncs_.end())
    found->second.state.set_refused_join(std::string(result.message()));
}

pb::Observation Syncs::Observe() const {
  pb::Observation observation;
  mutex_.Lock();
  observation.set_generation(generation_);
  observation.set_node(address_);
  observation.set_unsaved(state_.Unsaved());
  const std::map<std::string, Sync> syncs = syncs_;
  mutex_.Unlock();
  for (const auto& [name, sync] : syncs) {
    pb::SyncState& state = (*observation.mutable_syncs())[name] = sync.state;
    if (sync.node != nullptr) sync.node->Observe(state);
    if (sync.coordinator != nullptr) *state.mutable_roster() = sync.coordinator->Observe();
  }
  return observation;
}

void Syncs::Collect(Scrape& scrape) const {
  mutex_.Lock();
  const std::map<std::string, Sync> syncs = syncs_;
  mutex_.Unlock();
  for (const auto& [name, sync] : syncs) {
    // The coordinator goes first: it knows of all a replica's ranks, and the node only of its own.
    if (sync.coordinator != nullptr) sync.coordinator->Collect(name, scrape);
    if (sync.node != nullptr) sync.node->Collect(scrape);
  }
}

}  // namespace weightsync::server
