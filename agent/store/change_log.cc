#include "agent/store/change_log.h"

namespace weightsync::store {

constexpr size_t kLoggedVersions = 5;
// A message for each delta would cost more CPU than encoding it, so a reader waits briefly for a few.
constexpr size_t kNewsBatch = 512;
constexpr std::chrono::milliseconds kLinger(4);

void ChangeLog::Rewind(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  versions_.erase(versions_.lower_bound(version), versions_.end());
  closed_ = version - 1;
}

void ChangeLog::Record(uint64_t version, std::span<const uint64_t> pieces) {
  if (pieces.empty()) return;
  absl::MutexLock lock(&mutex_);
  if (version <= closed_) return;
  std::vector<uint64_t>& changed = versions_[version];
  changed.insert(changed.end(), pieces.begin(), pieces.end());
  if (versions_.size() > kLoggedVersions) versions_.erase(versions_.begin());
}

std::optional<ChangeLog::News> ChangeLog::Read(Cursor& cursor, Time deadline) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto has = [&](size_t changes) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const auto open = versions_.find(cursor.version);
    return closed_ >= cursor.version ||
           (open != versions_.end() && open->second.size() >= cursor.read + changes);
  };
  if (!AwaitUntil(mutex_, deadline, [&] { return has(1); })) return std::nullopt;
  AwaitUntil(mutex_, Clock::now() + kLinger, [&] { return has(kNewsBatch); });
  if (!has(1)) return std::nullopt;
  const auto next = versions_.lower_bound(cursor.version);
  if (next == versions_.end() || next->first > std::max(closed_, cursor.version)) {
    cursor = {closed_ + 1};
    return News{closed_, {}, true};
  }
  const auto& [version, pieces] = *next;
  const size_t read = version == cursor.version ? std::min(cursor.read, pieces.size()) : 0;
  cursor = version <= closed_ ? Cursor{version + 1} : Cursor{version, pieces.size()};
  return News{version, {pieces.begin() + static_cast<int64_t>(read), pieces.end()}, version <= closed_};
}

}  // namespace weightsync::store
