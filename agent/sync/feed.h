#pragma once

#include <functional>
#include <list>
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

// By lane. See pb::Retain::Feeders.
using Feeders = std::map<uint64_t, std::vector<std::string>>;
std::vector<std::string> FeedersOf(const Feeders& feeders, uint64_t lane);

// Stages the changes to some of one trainer node's pieces as they are made, and passes them on to the nodes
// that it feeds. The pieces of lanes that have the same feeders make a strand, which comes from the nearest
// of those that works, or else from the trainer's node. Thread-safe.
class Feed {
 public:
  struct Progress {
    bool operator==(const Progress&) const = default;

    uint64_t passed = 0;  // Nothing more will come for this version or an older one.
    uint64_t parcels = 0;
    bool live = true;
  };

  // It begins after that version. Each strand is keyed by one of its lanes.
  Feed(const FeedContext& context, FrameLog& frames, std::shared_ptr<Supplier> source, uint64_t begun,
       std::map<uint64_t, pb::FeedRequest>&& strands, const Feeders& feeders);
  ~Feed() { Stop(); }
  // Also ends what it relays.
  void Stop();

  void SetFeeders(const Feeders& feeders);
  // See Inbox::Bypassed.
  std::string Bypassed(uint64_t after) const;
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

  // The feed's mutex guards all but the first two.
  struct Strand {
    // The feeder to ask, or nothing for the source.
    std::string Choose() const;
    bool ShouldMove() const;

    const uint64_t lane;
    pb::FeedRequest request;  // Its version is the thread's, and the rest does not change.
    std::vector<std::string> feeders;
    uint64_t passed;
    uint64_t opened = passed;
    bool live = true;
    Time heard = Clock::now();
    std::map<std::string, Shunning> shunned;
    // Of the present stream.
    std::string feeder;
    std::shared_ptr<Interrupt> hang_up;
  };

  void Run(Strand& strand);
  void Stage(Strand& strand, const pb::Parcel& parcel);
  void Pass(Strand& strand, uint64_t version) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetLive(Strand& strand, bool live) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const FeedContext& context_;
  FrameLog& frames_;
  const std::shared_ptr<Supplier> source_;
  const uint64_t begun_;
  absl::flat_hash_set<uint64_t> pieces_;
  Journal staged_;

  mutable absl::Mutex mutex_;
  std::list<Strand> strands_;
  Progress progress_ ABSL_GUARDED_BY(mutex_);  // Of the slowest strand.
  uint64_t reached_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;  // It keeps no frames of this version or an older one.
  // The last feeder that fell silent, and the version that had passed then.
  std::string silent_ ABSL_GUARDED_BY(mutex_);
  uint64_t silent_after_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<const void*, uint64_t> relayed_ ABSL_GUARDED_BY(mutex_);  // The version that each stream has sent.
  Interrupt stop_;
  std::vector<std::jthread> threads_;
};

}  // namespace weightsync
