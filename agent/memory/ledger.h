#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace weightsync {

enum class Tag { kWindow, kStore, kStaging, kOffload, kChecker };
inline constexpr Tag kTags[] = {Tag::kWindow, Tag::kStore, Tag::kStaging, Tag::kOffload, Tag::kChecker};
const char* ToString(Tag tag);

// The right to touch some bytes, until it is destroyed.
using Grant = std::shared_ptr<const void>;

// Accounts for all the weight-sized host memory of one agent. It outlives its grants. Thread-safe.
class Ledger {
 public:
  explicit Ledger(int64_t limit) : limit_(limit) {}

  // Memory that is already granted stays so, even above a lower limit.
  void SetLimit(const std::string& sync, std::optional<int64_t> limit);

  // The sync has ended.
  void Forget(const std::string& sync);

  // Fails with a BudgetError that lists the holders.
  absl::StatusOr<Grant> Acquire(const std::string& sync, Tag tag, const std::string& owner, int64_t bytes);

  int64_t Limit(const std::string& sync) const;
  int64_t Headroom(const std::string& sync) const;
  int64_t Held(const std::string& sync, Tag tag) const;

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

  int64_t SyncHeadroom(const std::string& sync) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  std::string Holders(const std::string& sync, bool others) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const int64_t limit_;
  mutable absl::Mutex mutex_;
  std::map<std::string, int64_t> limits_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Refused> refusals_ ABSL_GUARDED_BY(mutex_);
  std::map<Holder, int64_t> held_ ABSL_GUARDED_BY(mutex_);
  int64_t total_ ABSL_GUARDED_BY(mutex_) = 0;
};

// One sync's way into the ledger.
struct Account {
  Ledger& ledger;
  std::string sync;

  absl::StatusOr<Grant> Acquire(Tag tag, const std::string& owner, int64_t bytes) const {
    return ledger.Acquire(sync, tag, owner, bytes);
  }
};

}  // namespace weightsync
