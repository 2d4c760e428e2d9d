#include "agent/memory/ledger.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

// Set aside for each sync: the full-sized windows of sixteen ranks, within a quarter of the node's limit.
constexpr int64_t kWindowAllowance = 144 << 20;
constexpr int64_t kShareForWindows = 4;
// A cgroup also pays for socket buffers, page tables and the heap, which no grant covers.
constexpr int64_t kShareForMargin = 32;
constexpr int64_t kLeastMargin = 32 << 20;
constexpr int64_t kLargestMargin = 1 << 30;
// memory.stat can take milliseconds on a large machine.
constexpr std::chrono::milliseconds kSampleLife(100);

}  // namespace

const char* ToString(Tag tag) {
  constexpr const char* kNames[] = {"window", "store", "staging", "offload", "checker"};
  return kNames[static_cast<int>(tag)];
}

void Ledger::SetLimit(const std::string& sync, std::optional<int64_t> limit) {
  absl::MutexLock lock(&mutex_);
  if (std::exchange(limits_[sync], limit) != limit) refusals_.erase(sync);
}

void Ledger::Forget(const std::string& sync) {
  absl::MutexLock lock(&mutex_);
  limits_.erase(sync);
  peaks_.erase(sync);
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

std::shared_ptr<const void> Ledger::Offer(const std::string& sync, Evictable& cache) {
  absl::MutexLock lock(&caches_mutex_);
  return {this, [this, entry = caches_.insert(caches_.end(), {sync, &cache})](const void*) {
            absl::MutexLock withdraw(&caches_mutex_);
            caches_.erase(entry);
          }};
}

void Ledger::MakeRoom(const std::string& sync, Tag tag, int64_t bytes) {
  const auto room = [&] {
    absl::MutexLock lock(&mutex_);
    return RoomFor(sync, tag);
  };
  const Room before = room();
  if (bytes <= before.least()) return;

  absl::MutexLock lock(&caches_mutex_);
  int64_t own = 0;
  int64_t all = 0;
  for (const auto& [its_sync, cache] : caches_) {
    const int64_t evictable = cache->evictable_bytes();
    own += its_sync == sync ? evictable : 0;
    all += evictable;
  }
  // A grant that can never fit is asked for at every version, and would empty the caches each time.
  if (bytes - own > before.in_sync || bytes - all > before.on_node) return;
  for (const auto& [its_sync, cache] : caches_) {
    while (its_sync == sync && bytes > room().least() && cache->EvictOldest()) {
    }
  }
  for (const auto& [its_sync, cache] : caches_) {
    while (bytes > room().on_node && cache->EvictOldest()) {
    }
  }
}

absl::StatusOr<Grant> Ledger::Acquire(const std::string& sync, Tag tag, const std::string& owner,
                                      int64_t bytes, Evict evict) {
  if (evict == Evict::kAsNeeded) MakeRoom(sync, tag, bytes);
  absl::MutexLock lock(&mutex_);
  if (const Room room = RoomFor(sync, tag); bytes > room.least()) {
    const bool over_sync = bytes > room.in_sync;
    absl::Status refusal = BudgetError(
        owner, " needs ", HumanBytes(bytes), " of host memory (", ToString(tag), "), which would pass ",
        over_sync ? "spec.hostMemory.limit, " + HumanBytes(limits_[sync].value_or(0)) : NodeLimitText(room),
        ". Holders: ", Holders(sync, !over_sync), ".");
    refusals_[sync] = {std::string(refusal.message())};
    return refusal;
  }
  const auto entry = held_.try_emplace({sync, tag, owner}).first;
  entry->second += bytes;
  total_ += bytes;
  if (limits_.contains(sync)) peaks_[sync] = std::max(peaks_[sync], Sum(sync, std::nullopt));
  return Grant(this, [this, holder = entry->first, bytes](const void*) {
    absl::MutexLock release(&mutex_);
    total_ -= bytes;
    if ((held_[holder] -= bytes) == 0) held_.erase(holder);
  });
}

int64_t Ledger::Limit(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  const auto own = limits_.find(sync);
  return std::min({limit_, own == limits_.end() ? limit_ : own->second.value_or(limit_),
                   SampleCgroup().memory.value_or(CgroupMemory()).limit.value_or(limit_)});
}

int64_t Ledger::Headroom(const std::string& sync, Tag tag) const {
  absl::MutexLock lock(&mutex_);
  return std::max<int64_t>(0, RoomFor(sync, tag).least());
}

int64_t Ledger::Held(const std::string& sync, std::optional<Tag> tag) const {
  absl::MutexLock lock(&mutex_);
  return Sum(sync, tag);
}

int64_t Ledger::Peak(const std::string& sync) const {
  absl::MutexLock lock(&mutex_);
  const auto found = peaks_.find(sync);
  return found == peaks_.end() ? 0 : found->second;
}

std::vector<Ledger::Holding> Ledger::Holdings(const std::string& sync) const {
  std::vector<Holding> holdings;
  absl::MutexLock lock(&mutex_);
  for (const auto& [holder, bytes] : held_) {
    const auto& [its_sync, tag, owner] = holder;
    if (its_sync == sync) holdings.push_back({tag, owner, bytes});
  }
  std::ranges::stable_sort(holdings, std::greater(), &Holding::bytes);
  return holdings;
}

int64_t Ledger::Sum(const std::string& sync, std::optional<Tag> tag) const {
  int64_t sum = 0;
  for (const auto& [holder, bytes] : held_) {
    if (std::get<0>(holder) == sync && (!tag || std::get<1>(holder) == tag)) sum += bytes;
  }
  return sum;
}

const Ledger::Sample& Ledger::SampleCgroup() const {
  if (Clock::now() < sample_.at + kSampleLife) return sample_;
  sample_ = {Clock::now(), cgroup_.Read()};
  if (const std::optional<CgroupMemory>& memory = sample_.memory; memory && memory->limit) {
    // The cgroup's use includes only those granted bytes that have been touched.
    sample_.ceiling = *memory->limit - memory->used + std::min(total_, ResidentBytes()) -
                      std::clamp(*memory->limit / kShareForMargin, kLeastMargin, kLargestMargin);
  }
  return sample_;
}

Ledger::Room Ledger::RoomFor(const std::string& sync, Tag tag) const {
  const int64_t ceiling = std::min(limit_, SampleCgroup().ceiling);
  // One more than there are, for the next sync to be configured.
  const int64_t syncs = std::ssize(limits_) + 1;
  const int64_t allowance = std::clamp<int64_t>(ceiling / kShareForWindows / syncs, 0, kWindowAllowance);
  int64_t held = 0;
  std::map<std::string_view, int64_t> windows;
  for (const auto& [holder, bytes] : held_) {
    const auto& [its_sync, its_tag, owner] = holder;
    held += its_sync == sync ? bytes : 0;
    if (its_tag == Tag::kWindow && limits_.contains(its_sync)) windows[its_sync] += bytes;
  }
  int64_t set_aside = syncs * allowance;
  for (const auto& [its_sync, bytes] : windows) set_aside -= std::min(bytes, allowance);
  if (tag == Tag::kWindow && windows[sync] < allowance) set_aside = 0;

  const auto own = limits_.find(sync);
  const int64_t limit = own == limits_.end() ? INT64_MAX : own->second.value_or(INT64_MAX);
  return {limit - held, ceiling - total_ - set_aside, set_aside};
}

std::string Ledger::NodeLimitText(const Room& room) const {
  const CgroupMemory cgroup = sample_.memory.value_or(CgroupMemory());
  return absl::StrCat(
      sample_.ceiling < limit_
          ? absl::StrCat("the headroom in the agent's cgroup, which uses ", HumanBytes(cgroup.used), " of ",
                         HumanBytes(cgroup.limit.value_or(0)))
          : "the agent's --memory-limit, " + HumanBytes(limit_),
      room.set_aside > 0 ? ", with " + HumanBytes(room.set_aside) + " set aside for windows" : "");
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
