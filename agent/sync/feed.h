#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "agent/store/frame_log.h"
#include "agent/store/journal.h"
#include "agent/sync/ways.h"

namespace weightsync {

// What all the feeds of a node have in common.
struct FeedContext {
  RelayDialer dial;
  std::function<Duration()> patience;  // See RelayPatience.
  // Counts a fallback, by its reason in the metrics.
  std::function<void(const char* reason)> count = [](const char*) {};
};

// Stages the changes to some of one trainer node's pieces as they are made, and passes them on to the nodes
// that it feeds. They come from the nearest feeder that works, or else from that node. Thread-safe.
class Feed {
 public:
  struct Progress {
    bool operator==(const Progress&) const = default;

    uint64_t passed = 0;  // Nothing more will come for this version or an older one.
    uint64_t parcels = 0;
    bool live = true;
  };

  // It begins after the request's version.
  Feed(const FeedContext& context, FrameLog& frames, std::shared_ptr<Supplier> source,
       pb::FeedRequest request, std::vector<std::string> feeders);
  ~Feed() { Stop(); }
  // Also ends what it relays.
  void Stop();

  void SetFeeders(std::vector<std::string> feeders);
  // Every rank here holds `version`. Returns the newest that no relayed stream still needs the frames of.
  uint64_t Reach(uint64_t version);

  Progress progress() const;
  // False if nothing has changed since `seen` by the end of the wait.
  bool AwaitNews(const Progress& seen, const Wait& wait) const;

  bool Covers(const pb::FeedRequest& request) const;
  // `moved` is called when the stream has sent all of another version, and when it has ended.
  absl::Status Relay(const pb::FeedRequest& request, const Wait& wait, const ParcelHandler& handler,
                     const std::function<void()>& moved);

 private:
  // A feeder that has failed is tried again after that time, or after that version.
  struct Shunning {
    Time until;
    uint64_t through;
  };

  void Run();
  // The feeder to ask, or nothing for the source.
  std::string Choose() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool ShouldMove() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Stage(const pb::Parcel& parcel);
  void Open(uint64_t version) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Pass(uint64_t version) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const FeedContext& context_;
  FrameLog& frames_;
  const std::shared_ptr<Supplier> source_;
  pb::FeedRequest request_;  // Its version is the thread's, and the rest does not change.
  const uint64_t begun_ = request_.after_version();
  absl::flat_hash_set<uint64_t> pieces_;
  Journal staged_;

  mutable absl::Mutex mutex_;
  Progress progress_ ABSL_GUARDED_BY(mutex_);
  uint64_t opened_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t reached_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;  // It keeps no frames of this version or an older one.
  Time heard_ ABSL_GUARDED_BY(mutex_) = Clock::now();
  std::vector<std::string> feeders_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Shunning> shunned_ ABSL_GUARDED_BY(mutex_);
  // Of the present stream.
  std::string feeder_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Interrupt> hang_up_ ABSL_GUARDED_BY(mutex_);
  std::map<const void*, uint64_t> relayed_ ABSL_GUARDED_BY(mutex_);  // The version that each stream has sent.
  Interrupt stop_;
  std::jthread thread_;
};

}  // namespace weightsync
