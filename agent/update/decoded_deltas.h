#pragma once

#include <optional>
#include <string>
#include <vector>

#include "agent/distribute/piece_source.h"

namespace weightsync::update {

// The routes that an engine rank's next update will take, checked and decoded while the engine still runs.
// It only saves time, so the ledger may evict it. It gives each route away once. Thread-safe.
class DecodedDeltas final : public PieceSource, public memory::Evictable {
 public:
  DecodedDeltas(const Account& account, const std::string& rank)
      : account_(account.For(Need::kCache)),
        owner_("the decoded changes of " + rank),
        offer_(account.ledger.Offer(account.sync, *this)) {}

  // Frees all that it has, and expects that many pieces.
  void Reset(size_t pieces);
  // `route` passed CheckRoute. One that is long or has a whole frame is left out. False if memory is short.
  bool Add(size_t piece, std::vector<Frame> route);
  absl::Status Get(Search& search, Requests requests, Handler handler) override;

  int64_t EvictableBytes(Need) const override;
  bool Evict(Need) override;

 private:
  const Account account_;
  const std::string owner_;
  mutable absl::Mutex mutex_;
  std::optional<memory::Carver> carver_ ABSL_GUARDED_BY(mutex_);
  size_t pieces_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t frames_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::vector<Frame>> routes_ ABSL_GUARDED_BY(mutex_);
  memory::Charge index_ ABSL_GUARDED_BY(mutex_){account_, owner_};
  const std::shared_ptr<const void> offer_;  // Last, so that it is withdrawn first.
};

}  // namespace weightsync::update
