#pragma once

#include <functional>

#include "agent/sync/base.h"
#include "agent/sync/depot.h"
#include "agent/sync/history.h"
#include "agent/sync/inbox.h"

namespace weightsync {

// Serves other rollout nodes what this one has or is about to have. It fetches nothing on their behalf, so a
// joiner costs the nodes before it no memory. Thread-safe.
class Relay final : public Supplier {
 public:
  Relay(const History& history, Inbox& inbox, const Depot& depot, Base& base,
        std::function<Duration()> patience)
      : history_(history), inbox_(inbox), depot_(depot), base_(base), patience_(std::move(patience)) {}

  absl::StatusOr<pb::Description> Describe(const pb::DescribeRequest& request, const Wait&) override {
    return history_.Describe(request);
  }
  absl::Status Fetch(const pb::FetchRequest& request, Gpu* berth, const Wait& wait,
                     const ParcelHandler& handler) override;
  absl::Status Feed(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler) override {
    return inbox_.Relay(request, wait, handler);
  }

 private:
  // Calls `flush` before it waits, and at each heartbeat.
  absl::StatusOr<std::vector<Frame>> Await(const pb::FetchRequest& request, const pb::Want& want,
                                           const Wait& wait,
                                           const std::function<absl::Status()>& flush) const;

  const History& history_;
  Inbox& inbox_;
  const Depot& depot_;
  Base& base_;
  const std::function<Duration()> patience_;
};

}  // namespace weightsync
