#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"
#include "agent/transport/transport.h"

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
};

// Stages frames on a rollout node while its engines generate, once for all its ranks. It only saves
// time: whatever it lacks, a round fetches. Thread-safe.
class Inbox {
 public:
  explicit Inbox(const Account& account) : account_(account), frames_(account, "staged updates") {}
  ~Inbox();

  // The member holds `version`, and wants every later change to its pieces.
  void Follow(uint64_t member, const std::shared_ptr<const Needs>& needs, uint64_t version);
  void Unfollow(uint64_t member);

  // The frames that take a piece to its fingerprint in `version`. Waits while the source is still
  // sending that version and the route is not complete; `before_waiting` is called first.
  std::optional<std::vector<Frame>> Take(const std::string& source, uint64_t version, uint64_t piece,
                                         std::optional<uint64_t> held, uint64_t target, const Wait& wait,
                                         const std::function<void()>& before_waiting);

 private:
  struct Follower {
    std::shared_ptr<const Needs> needs;
    uint64_t version;
  };
  struct Feed {
    ~Feed() { stop.Raise(absl::CancelledError()); }

    uint64_t key = 0;  // Of the set of pieces.
    pb::FeedRequest request;
    Interrupt stop;
    std::jthread thread;
  };
  struct Progress {
    uint64_t passed = 0;  // Nothing more will come for this version or an older one.
    uint64_t parcels = 0;
    bool live = false;
  };

  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(membership_);
  void Resubscribe() ABSL_EXCLUSIVE_LOCKS_REQUIRED(membership_);
  void Run(const std::string& source, Supplier& supplier, Feed& feed);
  absl::Status Stage(const std::string& source, const pb::Parcel& parcel);

  const Account account_;
  FrameLog frames_;

  absl::Mutex membership_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::map<uint64_t, Follower> followers_ ABSL_GUARDED_BY(membership_);
  std::map<std::string, std::unique_ptr<Feed>> feeds_ ABSL_GUARDED_BY(membership_);

  absl::Mutex mutex_;
  std::map<std::string, Progress> progress_ ABSL_GUARDED_BY(mutex_);
  uint64_t floor_ ABSL_GUARDED_BY(mutex_) = 0;  // Every follower holds this version.
};

}  // namespace weightsync
