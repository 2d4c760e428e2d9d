#include "agent/distribute/manifest_cache.h"

#include "absl/cleanup/cleanup.h"
#include "common/status.h"

namespace weightsync::distribute {

absl::StatusOr<std::shared_ptr<const PieceList>> ManifestCache::ListOf(const pb::EnginePlan::Part& part) {
  absl::MutexLock lock(&lists_mutex_);
  std::erase_if(lists_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const PieceList>& known = lists_[PieceList::KeyOf(part.pieces(), part.source())];
  if (std::shared_ptr<const PieceList> list = known.lock()) return list;
  const auto held = std::make_shared<std::pair<Grant, PieceList>>();
  ASSIGN_OR_RETURN(held->first, account_.Acquire(Tag::kPlan, "the engines' plans",
                                                 part.shards_size() * plan::kTableBytesPerListedPiece));
  ASSIGN_OR_RETURN(held->second, PieceList::Unpack(part.pieces(), part.source()));
  const std::shared_ptr<const PieceList> list(held, &held->second);
  known = list;
  return list;
}

void ManifestCache::Add(uint64_t version, std::shared_ptr<const pb::Manifest> manifest) {
  if (manifest == nullptr || manifest->fingerprints().empty()) return;
  const std::pair key(version, manifest->list());
  absl::MutexLock lock(&mutex_);
  manifests_[key] = std::move(manifest);
}

std::shared_ptr<const pb::Manifest> ManifestCache::Find(uint64_t version, const PieceList& list) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto found = manifests_.find({version, list.key()});
  return found == manifests_.end() ? nullptr : found->second;
}

absl::Status ManifestCache::Describe(Search& search, std::span<ManifestRequest* const> requests,
                                     PieceSource& upstream) {
  const Time latest = std::min(Clock::now() + peers_.stall_timeout(), search.wait.deadline);
  for (bool turn = false; !turn;) {
    RETURN_IF_ERROR(search.wait.interrupt.status());
    RETURN_IF_ERROR(search.idle());
    absl::MutexLock lock(&mutex_);
    turn =
        AwaitUntil(mutex_, Clock::now() + transport::kHeartbeat / 4,
                   [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !describing_.contains(search.lane); }) ||
        Clock::now() >= latest;
    if (turn) describing_.insert(search.lane);
  }
  const absl::Cleanup end_turn = [&] {
    absl::MutexLock lock(&mutex_);
    describing_.erase(describing_.find(search.lane));
  };
  for (ManifestRequest* request : requests) request->manifest = Find(search.version.number, *request->list);
  absl::Status described = upstream.Describe(search, requests);
  for (const ManifestRequest* request : requests) Add(search.version.number, request->manifest);
  return described;
}

}  // namespace weightsync::distribute
