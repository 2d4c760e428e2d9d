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

namespace weightsync::memory {

enum class Tag { kWindow, kStore, kStaging, kOffload, kChecker, kPlan, kTransport };
inline constexpr Tag kTags[] = {Tag::kWindow,  Tag::kStore, Tag::kStaging,  Tag::kOffload,
                                Tag::kChecker, Tag::kPlan,  Tag::kTransport};
const char* ToString(Tag tag);

// The right to touch some bytes, until it is destroyed.
using Grant = std::shared_ptr<const void>;

// How much a grant matters. Less important memory yields to more, so more room never makes a call fail.
enum class Need {
  kCache,  // It saves time. It evicts nothing, and leaves what is set aside.
  kRelay,  // Frames on their way through a relay. Like kCache, but it may use what is set aside.
  kCopy,  // A copy of the model that the sync can do without. It evicts caches, and leaves what is set aside.
  kRequired,  // A call fails without it. It evicts caches, and then its own sync's copies.
  kInUse,     // Already allocated. Like kRequired, but it is never refused.
};

// Memory that can be given up. Both methods are called from any thread, for a grant of that `need`. It must
// not ask for more than Need::kRelay while it holds a lock that they take.
class Evictable {
 public:
  virtual ~Evictable() = default;
  virtual int64_t EvictableBytes(Need need) const = 0;
  // Gives up what is least useful. False if it has nothing to give.
  virtual bool Evict(Need need) = 0;
};

// Accounts for all the weight-sized host memory of one agent. It outlives its grants. Thread-safe.
class Ledger {
 public:
  explicit Ledger(int64_t limit, Cgroup cgroup = Cgroup(), Machine machine = Machine())
      : limit_(limit), cgroup_(std::move(cgroup)), machine_(std::move(machine)) {}

  // From now on the sync has room set aside for its windows. Memory that is already granted stays so, even
  // above a lower limit.
  void SetLimit(const std::string& sync, std::optional<int64_t> limit);

  // Room that the sync's caches and copies must leave, for needs that are known to be coming.
  void SetAside(const std::string& sync, int64_t bytes) {
    absl::MutexLock lock(&mutex_);
    set_aside_[sync] = bytes;
  }
  // The sync has ended.
  void Forget(const std::string& sync);

  // The ledger may evict from `cache` until the result is dropped.
  std::shared_ptr<const void> Offer(const std::string& sync, Evictable& cache);

  // Fails with a BudgetError that lists the holders.
  absl::StatusOr<Grant> Acquire(const std::string& sync, Tag tag, const std::string& owner, int64_t bytes,
                                Need need = Need::kRequired);

  // If other processes have filled the machine, gives up caches and then copies. Call it often.
  void YieldToNeighbours();

  // The tightest of the limits that were set: the sync's, the agent's and its cgroup's.
  int64_t Limit(const std::string& sync) const;
  // What the sync could be granted now, with no eviction.
  int64_t Headroom(const std::string& sync, Tag tag = Tag::kStaging, Need need = Need::kRequired) const {
    absl::MutexLock lock(&mutex_);
    return std::max<int64_t>(0, RoomFor(sync, tag, need).least());
  }
  // What its caches hold, and could still be granted.
  int64_t CacheRoom(const std::string& sync) const;
  int64_t Held(const std::string& sync, std::optional<Tag> tag = std::nullopt) const {
    absl::MutexLock lock(&mutex_);
    return Sum(sync, tag);
  }
  // The most that the sync has held at once.
  int64_t Peak(const std::string& sync) const;

  struct Usage {
    Tag tag;
    std::string owner;
    int64_t bytes;
  };
  // The largest first.
  std::vector<Usage> Holdings(const std::string& sync) const;

  // The last refusal or eviction of a copy, until the limit changes or a version passes without one.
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
    int64_t machine_ceiling;
  };
  struct Sample {
    Time at;
    std::optional<CgroupMemory> memory;
    std::optional<MachineMemory> machine;
    // The most that all grants together may come to.
    int64_t cgroup_ceiling = INT64_MAX;
    int64_t machine_ceiling = INT64_MAX;
    int64_t machine_ceiling_for_essentials = INT64_MAX;
  };

  // Evicts what would yield to a grant of `level`. Returns whether that cost more than caches.
  bool MakeRoom(const std::string& sync, Tag tag, int64_t bytes, Need need, Need level)
      ABSL_LOCKS_EXCLUDED(mutex_);
  Room RoomFor(const std::string& sync, Tag tag, Need need) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t Sum(const std::string& sync, std::optional<Tag> tag) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  const Sample& SampleKernel() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string NodeLimitText(const Room& room) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  std::string Holders(const std::string& sync, bool others) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const int64_t limit_;
  const Cgroup cgroup_;
  const Machine machine_;
  // Taken before any cache's own lock, which is taken before `mutex_`.
  absl::Mutex caches_mutex_;
  std::list<std::pair<std::string, Evictable*>> caches_ ABSL_GUARDED_BY(caches_mutex_);
  mutable absl::Mutex mutex_;
  mutable Sample sample_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::optional<int64_t>> limits_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> set_aside_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> cached_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> evicting_ ABSL_GUARDED_BY(mutex_);  // Caches may not take this room.
  std::map<std::string, Refused> refusals_ ABSL_GUARDED_BY(mutex_);
  std::map<Holder, int64_t> held_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> peaks_ ABSL_GUARDED_BY(mutex_);
  int64_t total_ ABSL_GUARDED_BY(mutex_) = 0;
};

// One sync's way into the ledger.
struct Account {
  Ledger& ledger;
  std::string sync;
  Need need = Need::kRequired;
  std::optional<uint32_t> numa_node;  // Where its arenas should lie.

  Account For(Need other) const { return {ledger, sync, other, numa_node}; }
  Account Near(std::optional<uint32_t> node) const { return {ledger, sync, need, node}; }
  int64_t Headroom() const { return ledger.Headroom(sync, Tag::kStaging, need); }
  // All that has been granted to the owner, its tables and the rounding of its arenas included.
  int64_t HeldBy(std::string_view owner) const;
  absl::StatusOr<Grant> Acquire(Tag tag, const std::string& owner, int64_t bytes) const {
    return ledger.Acquire(sync, tag, owner, bytes, need);
  }
};

// Keeps a table on the heap in the ledger, as it grows and shrinks. Not thread-safe.
class Charge {
 public:
  Charge(Account account, std::string owner) : account_(std::move(account)), owner_(std::move(owner)) {}
  // If it fails, the charge stays as it was.
  absl::Status Set(int64_t bytes);
  bool HasRoom(int64_t bytes) const { return StepTo(bytes) <= account_.Headroom(); }
  int64_t granted() const { return grants_.empty() ? 0 : grants_.back().first; }

 private:
  int64_t StepTo(int64_t bytes) const;

  Account account_;
  std::string owner_;
  std::vector<std::pair<int64_t, Grant>> grants_;  // Each with the sum of itself and those before it.
};

}  // namespace weightsync::memory

namespace weightsync {
using memory::Account, memory::Grant, memory::Need, memory::Tag, memory::ToString;
}  // namespace weightsync
