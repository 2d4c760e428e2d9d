#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/store/frame_log.h"

namespace weightsync {

// The routes that an engine rank's next update will take, checked and decoded while the engine still runs.
// It only saves time, so the ledger may evict it. Thread-safe.
class DecodedDeltas final : public Evictable {
 public:
  DecodedDeltas(const Account& account, const std::string& rank)
      : account_(account.WithoutEviction()),
        owner_("the decoded changes of " + rank),
        offer_(account.ledger.Offer(account.sync, *this)) {}

  // Frees all that it has, and expects that many pieces.
  void Reset(size_t pieces);
  // `route` passed CheckRoute. One that is long or has a whole frame is left out. False if memory is short.
  bool Add(size_t piece, std::vector<Frame> route);
  // Gives the route away, or nothing.
  std::vector<Frame> Take(size_t piece);

  int64_t evictable_bytes() const override;
  bool EvictOldest() override;

 private:
  const Account account_;
  const std::string owner_;
  mutable absl::Mutex mutex_;
  std::optional<Carver> carver_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::vector<Frame>> routes_ ABSL_GUARDED_BY(mutex_);
  const std::shared_ptr<const void> offer_;  // Last, so that it is withdrawn first.
};

}  // namespace weightsync
