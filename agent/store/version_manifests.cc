#include "agent/store/version_manifests.h"

#include <algorithm>

namespace weightsync::store {

constexpr uint32_t kLookAhead = 16;

std::optional<uint64_t> VersionManifests::Version::Find(uint64_t id) const {
  const auto found = numbers->find(id);
  if (found == numbers->end() || !recorded[found->second]) return std::nullopt;
  return fingerprints[found->second];
}

void VersionManifests::Open(uint64_t version, uint64_t incarnation, std::shared_ptr<const Numbers> numbers) {
  constexpr size_t kDenseVersions = 4;
  changes_.Rewind(version);
  absl::MutexLock lock(&mutex_);
  DropUnread(UINT64_MAX);
  dense_.erase(dense_.lower_bound(version), dense_.end());
  while (dense_.size() >= kDenseVersions) dense_.erase(dense_.begin());
  const size_t size = numbers->size();
  versions_[version] = {incarnation, std::move(numbers), std::vector<uint64_t>(size),
                        std::vector<bool>(size)};
}

void VersionManifests::Record(uint64_t version, std::span<const ManifestEntry> entries) {
  absl::InlinedVector<uint64_t, 16> changed;
  absl::MutexLock lock(&mutex_);
  const auto found = versions_.find(version);
  if (found == versions_.end()) return;
  Version& held = found->second;
  for (const ManifestEntry& entry : entries) held.numbers->prefetch(entry.id);
  for (const ManifestEntry& entry : entries) {
    const auto number = held.numbers->find(entry.id);
    if (number == held.numbers->end() || held.recorded[number->second]) continue;
    held.recorded[number->second] = true;
    held.fingerprints[number->second] = entry.fingerprint;
    if (entry.changed) changed.push_back(entry.id);
    if (entry.dense && entry.from) dense_[version][entry.id] = *entry.from;
  }
  changes_.Record(version, changed);
}

void VersionManifests::Retain(const pb::Retain& retain) {
  absl::MutexLock lock(&mutex_);
  committed_ = retain.committed();
  pinned_ = {retain.pinned().begin(), retain.pinned().end()};
  // A later one may be a commit that this coordinator has yet to take up.
  DropUnread(committed_);
  changes_.CloseThrough(retain.closed());
}

void VersionManifests::DropUnread(uint64_t before) {
  std::erase_if(versions_, [&](const auto& held) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return held.first < before && held.first != committed_ && !pinned_.contains(held.first);
  });
}

void VersionManifests::Clear() {
  absl::MutexLock lock(&mutex_);
  versions_.clear();
  dense_.clear();
}

std::map<uint64_t, uint64_t> VersionManifests::Incarnations() const {
  absl::ReaderMutexLock lock(&mutex_);
  std::map<uint64_t, uint64_t> incarnations;
  for (const auto& [number, version] : versions_) incarnations[number] = version.incarnation;
  return incarnations;
}

std::optional<uint64_t> VersionManifests::Fingerprint(uint64_t version, uint64_t id) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto held = versions_.find(version);
  return held == versions_.end() ? std::nullopt : held->second.Find(id);
}

std::optional<pb::Manifest> VersionManifests::Of(const PieceList& list, uint64_t version) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto held = versions_.find(version);
  if (held == versions_.end() || version > committed_) return std::nullopt;
  pb::Manifest manifest;
  manifest.set_list(list.key());
  manifest.set_incarnation(held->second.incarnation);
  manifest.mutable_fingerprints()->Reserve(static_cast<int>(list.size()));
  for (uint32_t i = 0; i < list.size(); ++i) {
    held->second.numbers->prefetch(list.id(std::min(i + kLookAhead, list.size() - 1)));
    const std::optional<uint64_t> fingerprint = held->second.Find(list.id(i));
    if (!fingerprint) return std::nullopt;
    manifest.add_fingerprints(*fingerprint);
  }
  return manifest;
}

bool VersionManifests::ChangedDensely(uint64_t piece, uint64_t from) const {
  absl::ReaderMutexLock lock(&mutex_);
  return std::ranges::any_of(dense_, [&](const auto& version) {
    const auto found = version.second.find(piece);
    return found != version.second.end() && found->second == from;
  });
}

std::optional<uint64_t> VersionManifests::DenseFrom(uint64_t version, uint64_t piece) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto held = dense_.find(version);
  if (held == dense_.end() || !held->second.contains(piece)) return std::nullopt;
  return held->second.at(piece);
}

}  // namespace weightsync::store
