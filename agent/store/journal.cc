#include "agent/store/journal.h"

#include <algorithm>

#include "agent/store/frame_log.h"

namespace weightsync {
namespace {

// A message for each delta would cost more CPU than encoding it, so a reader waits briefly for a few.
constexpr size_t kNewsBatch = 512;
constexpr std::chrono::milliseconds kLinger(4);

}  // namespace

void Journal::Open(uint64_t version, uint64_t incarnation) {
  CloseThrough(version - 1);
  absl::MutexLock lock(&mutex_);
  versions_[version] = Blank(incarnation);
}

void Journal::Add(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  if (!versions_.contains(version)) versions_[version] = Blank(0);
}

Journal::Version Journal::Blank(uint64_t incarnation) const {
  Version blank{incarnation};
  blank.entries.reserve(last_entries_);
  blank.changed.reserve(last_changes_);
  return blank;
}

void Journal::Record(uint64_t version, std::span<const Entry> entries) {
  absl::MutexLock lock(&mutex_);
  const auto found = versions_.find(version);
  if (found == versions_.end()) return;
  for (const Entry& entry : entries) found->second.entries.prefetch(entry.id);
  for (const Entry& entry : entries) {
    if (found->second.entries.try_emplace(entry.id, entry).second && entry.changed) {
      found->second.changed.push_back(entry);
    }
  }
  last_entries_ = found->second.entries.size();
  last_changes_ = found->second.changed.size();
}

void Journal::CloseThrough(uint64_t version) {
  absl::MutexLock lock(&mutex_);
  for (auto& [number, held] : versions_) held.closed |= number <= version;
}

void Journal::Trim(uint64_t floor, const std::vector<uint64_t>& keep) {
  absl::MutexLock lock(&mutex_);
  for (auto it = versions_.begin(); it != versions_.end();) {
    const bool old = it->first <= floor || versions_.size() > kMaxHeldVersions;
    const bool drop = old && it->second.closed && std::ranges::find(keep, it->first) == keep.end();
    it = drop ? versions_.erase(it) : std::next(it);
  }
}

std::map<uint64_t, uint64_t> Journal::Incarnations() const {
  absl::ReaderMutexLock lock(&mutex_);
  std::map<uint64_t, uint64_t> incarnations;
  for (const auto& [number, version] : versions_) incarnations[number] = version.incarnation;
  return incarnations;
}

std::optional<uint64_t> Journal::Fingerprint(uint64_t version, uint64_t id) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto held = versions_.find(version);
  if (held == versions_.end()) return std::nullopt;
  const auto entry = held->second.entries.find(id);
  if (entry == held->second.entries.end()) return std::nullopt;
  return entry->second.fingerprint;
}

bool Journal::ChangedDensely(uint64_t piece, uint64_t from) const {
  absl::ReaderMutexLock lock(&mutex_);
  return std::ranges::any_of(versions_, [&](const auto& version) {
    const auto entry = version.second.entries.find(piece);
    return entry != version.second.entries.end() && entry->second.dense && entry->second.base == from;
  });
}

std::optional<Journal::News> Journal::Read(Cursor& cursor, Time deadline) const {
  absl::ReaderMutexLock lock(&mutex_);
  const auto has = [&](size_t changes) ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    const auto next = versions_.lower_bound(cursor.version);
    if (next == versions_.end()) return false;
    const size_t read = next->first == cursor.version ? cursor.read : 0;
    return next->second.closed || next->second.changed.size() >= read + changes;
  };
  if (!AwaitUntil(mutex_, deadline, [&] { return has(1); })) return std::nullopt;
  AwaitUntil(mutex_, Clock::now() + kLinger, [&] { return has(kNewsBatch); });
  if (!has(1)) return std::nullopt;

  const auto& [number, version] = *versions_.lower_bound(cursor.version);
  const auto read = static_cast<int64_t>(number == cursor.version ? cursor.read : 0);
  News news{number, {version.changed.begin() + read, version.changed.end()}, version.closed};
  cursor = version.closed ? Cursor{number + 1} : Cursor{number, version.changed.size()};
  return news;
}

}  // namespace weightsync
