#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "agent/memory/cgroup.h"
#include "common/clock.h"

namespace weightsync {

enum class Tag { kWindow, kStore, kStaging, kOffload, kChecker };
inline constexpr Tag kTags[] = {Tag::kWindow, Tag::kStore, Tag::kStaging, Tag::kOffload, Tag::kChecker};
const char* ToString(Tag tag);

// The right to touch some bytes, until it is destroyed.
using Grant = std::shared_ptr<const void>;

// Memory whose contents can be had again from elsewhere. Both methods are called from any thread.
class Evictable {
 public:
  virtual ~Evictable() = default;
  virtual int64_t evictable_bytes() const = 0;
  // False if it holds nothing.
  virtual bool EvictOldest() = 0;
};

// Whether a grant is worth evicting for. An Evictable asks only with kNothing, as it may hold its own lock.
enum class Evict { kAsNeeded, kNothing };

// Accounts for all the weight-sized host memory of one agent. It outlives its grants. Thread-safe.
class Ledger {
 public:
  explicit Ledger(int64_t limit, Cgroup cgroup = Cgroup()) : limit_(limit), cgroup_(std::move(cgroup)) {}

  // From now on the sync has room set aside for its windows. Memory that is already granted stays so, even
  // above a lower limit.
  void SetLimit(const std::string& sync, std::optional<int64_t> limit);

  // The sync has ended.
  void Forget(const std::string& sync);

  // The ledger may evict from `cache` until the result is dropped.
  std::shared_ptr<const void> Offer(const std::string& sync, Evictable& cache);

  // Fails with a BudgetError that lists the holders.
  absl::StatusOr<Grant> Acquire(const std::string& sync, Tag tag, const std::string& owner, int64_t bytes,
                                Evict evict = Evict::kAsNeeded);

  // The tightest of the limits that were set: the sync's, the agent's and its cgroup's.
  int64_t Limit(const std::string& sync) const;
  // What the sync could be granted now, with no eviction.
  int64_t Headroom(const std::string& sync, Tag tag = Tag::kStaging) const;
  int64_t Held(const std::string& sync, std::optional<Tag> tag = std::nullopt) const;
  // The most that the sync has held at once.
  int64_t Peak(const std::string& sync) const;

  struct Holding {
    Tag tag;
    std::string owner;
    int64_t bytes;
  };
  // The largest first.
  std::vector<Holding> Holdings(const std::string& sync) const;

  // The last refusal, until the sync's limit changes or a whole version has passed without one.
  std::string Refusal(const std::string& sync) const;
  // A version has been committed.
  void AgeRefusal(const std::string& sync);

 private:
  using Holder = std::tuple<std::string, Tag, std::string>;  // Sync, tag, owner.
  struct Refused {
    std::string message;
    bool aged = false;
  };
  // How much more fits under each limit. It is negative if more is held already.
  struct Room {
    int64_t least() const { return std::min(in_sync, on_node); }

    int64_t in_sync;
    int64_t on_node;
    int64_t set_aside;  // What `on_node` leaves out, for windows.
  };
  struct Sample {
    Time at;
    std::optional<CgroupMemory> memory;
    int64_t ceiling = INT64_MAX;  // The most that all grants together may come to.
  };

  void MakeRoom(const std::string& sync, Tag tag, int64_t bytes) ABSL_LOCKS_EXCLUDED(mutex_);
  Room RoomFor(const std::string& sync, Tag tag) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t Sum(const std::string& sync, std::optional<Tag> tag) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  const Sample& SampleCgroup() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string NodeLimitText(const Room& room) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  std::string Holders(const std::string& sync, bool others) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const int64_t limit_;
  const Cgroup cgroup_;
  // Taken before any cache's own lock, which is taken before `mutex_`.
  absl::Mutex caches_mutex_;
  std::list<std::pair<std::string, Evictable*>> caches_ ABSL_GUARDED_BY(caches_mutex_);
  mutable absl::Mutex mutex_;
  mutable Sample sample_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::optional<int64_t>> limits_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Refused> refusals_ ABSL_GUARDED_BY(mutex_);
  std::map<Holder, int64_t> held_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> peaks_ ABSL_GUARDED_BY(mutex_);
  int64_t total_ ABSL_GUARDED_BY(mutex_) = 0;
};

// One sync's way into the ledger.
struct Account {
  Ledger& ledger;
  std::string sync;
  Evict evict = Evict::kAsNeeded;
  std::optional<uint32_t> numa_node;  // Where its arenas should lie.

  // For memory that only saves time.
  Account WithoutEviction() const { return {ledger, sync, Evict::kNothing, numa_node}; }
  Account Near(std::optional<uint32_t> node) const { return {ledger, sync, evict, node}; }
  absl::StatusOr<Grant> Acquire(Tag tag, const std::string& owner, int64_t bytes) const {
    return ledger.Acquire(sync, tag, owner, bytes, evict);
  }
};

}  // namespace weightsync
