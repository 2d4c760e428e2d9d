#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"
#include "agent/sync/feed.h"

namespace weightsync {

// What one engine rank needs of one other node.
struct Need {
  std::shared_ptr<Supplier> supplier;
  std::vector<Piece> pieces;
  std::vector<int> widths;  // Of each piece's elements.
};
struct Needs {
  std::map<std::string, Need> by_source;
  int64_t bytes = 0;  // Of all those pieces, whole.
  uint64_t lane = 0;
};

// Stages frames on a rollout node while its engines generate, once for all its ranks. It only saves
// time: whatever it lacks, a round fetches. Thread-safe.
class Inbox {
 public:
  explicit Inbox(const Account& account, FeedContext context = {})
      : account_(account), context_(std::move(context)), frames_(account, "staged updates") {}

  // The member holds `version`, and wants every later change to its pieces.
  void Follow(uint64_t member, const std::shared_ptr<const Needs>& needs, uint64_t version);
  void Unfollow(uint64_t member);
  void SetFeeders(const pb::Retain& retain);
  // Says which feeder's silence has held up a version after that one, if any has.
  std::string Bypassed(uint64_t after) const;

  // The frames that take a piece to its fingerprint in `version`. Waits while the source is still
  // sending that version and the route is not complete; `before_waiting` is called first.
  std::optional<std::vector<Frame>> Take(const std::string& source, uint64_t version, uint64_t piece,
                                         std::optional<uint64_t> held, uint64_t target, const Wait& wait,
                                         const std::function<void()>& before_waiting);
  // The newest version, up to `version`, for which no more frames are on their way.
  uint64_t Staged(uint64_t version) const;
  const FrameLog& frames() const { return frames_; }

  // Feeds another node with what comes from the request's source. See Supplier::Feed.
  absl::Status Relay(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler);

 private:
  struct Follower {
    std::shared_ptr<const Needs> needs;
    uint64_t version;
  };
  struct Wanted {
    uint64_t key = 0;
    std::shared_ptr<Supplier> supplier;
    std::map<uint64_t, pb::FeedRequest> strands;  // By leading lane.
  };
  struct Subscription {
    uint64_t key;  // Of the pieces, and of how they are divided into strands.
    std::shared_ptr<Feed> feed;
  };

  // The version that every follower holds.
  uint64_t Floor() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // For each lane that is followed, the first of those that have the same feeders.
  std::map<uint64_t, uint64_t> Leaders() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  std::map<std::string, Wanted> ListWanted() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Resubscribe() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Feed> FeedFrom(const std::string& source) const;

  const Account account_;
  const FeedContext context_;
  FrameLog frames_;

  mutable absl::Mutex mutex_;
  std::map<uint64_t, Follower> followers_ ABSL_GUARDED_BY(mutex_);
  Feeders feeders_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Subscription> feeds_ ABSL_GUARDED_BY(mutex_);  // By source.
};

}  // namespace weightsync
