#include "agent/sync/history.h"

#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"

namespace weightsync {

void History::NoteCommit(const pb::CommitRecord& record) {
  absl::MutexLock lock(&mutex_);
  // A round may be on the version before.
  for (auto& [number, version] : versions_) {
    if (number != last_.version() && number != record.version()) version.fingerprints = {};
  }
  last_ = record;
  Version& version = versions_[record.version()];
  if (version.incarnation != record.incarnation()) version = {record.incarnation()};
  versions_.erase(versions_.upper_bound(record.version()), versions_.end());
  if (versions_.size() > kMaxHeldVersions) versions_.erase(versions_.begin());
}

void History::Clear() {
  absl::MutexLock lock(&mutex_);
  last_.Clear();
  versions_.clear();
}

pb::CommitRecord History::last_commit() const {
  absl::ReaderMutexLock lock(&mutex_);
  return last_;
}

uint64_t History::IncarnationOf(uint64_t version) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto found = versions_.find(version);
  return found == versions_.end() ? 0 : found->second.incarnation;
}

void History::NoteDescription(const pb::DescribeRequest& request, const pb::Description& description) {
  if (description.fingerprints_size() != request.pieces_size()) return;
  absl::MutexLock lock(&mutex_);
  const auto found = versions_.find(request.version());
  if (found == versions_.end() || found->second.incarnation != request.incarnation()) return;
  for (int i = 0; i < request.pieces_size(); ++i)
    found->second.fingerprints[Piece(request.pieces(i)).id] = description.fingerprints(i);
}

pb::Description History::Describe(const pb::DescribeRequest& request) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto found = versions_.find(request.version());
  if (found == versions_.end() || found->second.incarnation != request.incarnation()) return {};
  pb::Description description;
  for (const pb::Piece& piece : request.pieces()) {
    const auto known = found->second.fingerprints.find(Piece(piece).id);
    if (known == found->second.fingerprints.end()) return {};
    description.add_fingerprints(known->second);
  }
  return description;
}

}  // namespace weightsync
