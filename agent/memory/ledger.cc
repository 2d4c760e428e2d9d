#include "agent/memory/ledger.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/status.h"
#include "common/text.h"

namespace weightsync {

const char* ToString(Tag tag) {
  constexpr const char* kNames[] = {"window", "store", "staging", "offload", "checker"};
  return kNames[static_cast<int>(tag)];
}

void Ledger::SetLimit(const std::string& sync, std::optional<int64_t> limit) {
  absl::MutexLock lock(&mutex_);
  const auto present = limits_.find(sync);
  if (limit != (present == limits_.end() ? std::nullopt : std::optional(present->second)))
    refusals_.erase(sync);
  if (limit) {
    limits_[sync] = *limit;
  } else {
    limits_.erase(sync);
  }
}

void Ledger::Forget(const std::string& sync) {
  absl::MutexLock lock(&mutex_);
  limits_.erase(sync);
  refusals_.erase(sync);
}

std::string Ledger::Refusal(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  const auto found = refusals_.find(sync);
  return found == refusals_.end() ? "" : found->second.message;
}

void Ledger::AgeRefusal(const std::string& sync) {
  absl::MutexLock lock(&mutex_);
  const auto found = refusals_.find(sync);
  if (found != refusals_.end() && std::exchange(found->second.aged, true)) refusals_.erase(found);
}

absl::StatusOr<Grant> Ledger::Acquire(const std::string& sync, Tag tag, const std::string& owner,
                                      int64_t bytes) {
  absl::MutexLock lock(&mutex_);
  const bool over_sync = bytes > SyncHeadroom(sync);
  if (over_sync || bytes > limit_ - total_) {
    absl::Status refusal = BudgetError(
        owner, " needs ", HumanBytes(bytes), " of host memory (", ToString(tag), "), which would pass ",
        over_sync ? "spec.hostMemory.limit, " : "the agent's --memory-limit, ",
        HumanBytes(over_sync ? limits_.at(sync) : limit_), ". Holders: ", Holders(sync, !over_sync), ".");
    refusals_[sync] = {std::string(refusal.message())};
    return refusal;
  }
  const auto entry = held_.try_emplace({sync, tag, owner}).first;
  entry->second += bytes;
  total_ += bytes;
  return Grant(this, [this, holder = entry->first, bytes](const void*) {
    absl::MutexLock release(&mutex_);
    total_ -= bytes;
    if ((held_[holder] -= bytes) == 0) held_.erase(holder);
  });
}

int64_t Ledger::Limit(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  const auto own = limits_.find(sync);
  return own == limits_.end() ? limit_ : std::min(limit_, own->second);
}

int64_t Ledger::Headroom(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  return std::max<int64_t>(0, std::min(SyncHeadroom(sync), limit_ - total_));
}

int64_t Ledger::Held(const std::string& sync, Tag tag) const {
  absl::MutexLock lock(&mutex_);
  int64_t sum = 0;
  for (const auto& [holder, bytes] : held_) {
    if (std::get<0>(holder) == sync && std::get<1>(holder) == tag) sum += bytes;
  }
  return sum;
}

int64_t Ledger::SyncHeadroom(const std::string& sync) const {
  const auto own = limits_.find(sync);
  if (own == limits_.end()) return INT64_MAX;
  int64_t room = own->second;
  for (const auto& [holder, bytes] : held_) {
    if (std::get<0>(holder) == sync) room -= bytes;
  }
  return room;
}

std::string Ledger::Holders(const std::string& sync, bool others) const {
  std::vector<std::pair<int64_t, std::string>> sizes;
  for (const auto& [holder, bytes] : held_) {
    const auto& [its_sync, tag, owner] = holder;
    if (its_sync != sync && !others) continue;
    const std::string where = its_sync == sync ? "" : " of sync " + Quoted(its_sync);
    sizes.emplace_back(bytes, absl::StrCat(owner, where, " (", ToString(tag), ", ", HumanBytes(bytes), ")"));
  }
  std::ranges::sort(sizes, std::greater());
  std::vector<std::string> lines;
  lines.reserve(sizes.size());
  for (auto& [bytes, line] : sizes) lines.push_back(std::move(line));
  return lines.empty() ? "none" : Listed(lines);
}

}  // namespace weightsync
