#pragma once

#include <atomic>

#include "agent/distribute/piece_cache.h"
#include "agent/distribute/subscription.h"
#include "agent/store/change_log.h"

namespace weightsync::distribute {

// The lists of pieces that one rank gets from other nodes.
struct Interest {
  uint64_t lane = 0;
  PieceLists lists;
  PieceLists twins;  // Only their fingerprints are wanted.
};

// Brings frames and fingerprints to a rollout node while its engines generate, once for all its ranks, and
// passes them on to the next node. It only saves time: whatever it lacks, a round fetches. As a source it
// waits for what is still on its way. Thread-safe.
class Subscriptions final : public PieceSource {
 public:
  Subscriptions(Account account, Peers& peers, PieceCache& cache, ManifestCache& manifests);
  ~Subscriptions() override;

  // The follower holds `version`, and wants every later change to its pieces.
  void Follow(uint64_t follower, const std::shared_ptr<const Interest>& interest, uint64_t version);
  void Unfollow(uint64_t follower) { Follow(follower, nullptr, 0); }
  // Call it when a chain has changed.
  void OnChainsChanged();
  // The relay whose silence has held up a version after that one, if any has.
  std::optional<std::string> SilentRelay(uint64_t after) const {
    absl::ReaderMutexLock lock(&mutex_);
    return silent_ && silent_->second >= after ? std::optional(silent_->first) : std::nullopt;
  }
  // Why the frames of a version after that one came a slower way than they might have, if any did.
  std::optional<pb::Reason> Fallback(uint64_t after) const {
    absl::ReaderMutexLock lock(&mutex_);
    return fallback_ && fallback_->second > after ? std::optional(fallback_->first) : std::nullopt;
  }
  // The newest version, up to `version`, for which no more frames are on their way.
  uint64_t Prefetched(uint64_t version) const;

  absl::Status Describe(Search& search, std::span<ManifestRequest* const> requests) override;
  absl::Status Get(Search& search, Requests requests, Handler handler) override;
  // Answers another node's Watch.
  absl::Status Serve(const pb::PieceQuery& query, const Wait& wait, const BatchHandler& handler);

 private:
  struct Follower {
    std::shared_ptr<const Interest> interest;
    uint64_t version;
  };

  void Resubscribe() ABSL_EXCLUSIVE_LOCKS_REQUIRED(changing_);
  void Store(pb::PieceBatch& batch, const Payload& payload);
  void NoteProgress(const std::string* silent);
  // Those of which every subscription has had all.
  void CloseVersions() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Waits until `find` succeeds, no more can come for the list, or it is `until`.
  absl::Status Await(Search& search, const PieceList& list, Time until, absl::FunctionRef<bool()> find) const;
  // The query's lists, or none unless it is subscribed to all.
  PieceLists Covering(const pb::PieceQuery& query) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const Account account_;
  Peers& peers_;
  PieceCache& cache_;
  ManifestCache& manifests_;
  const Subscription::Owner owner_;
  store::ChangeLog changes_;
  std::atomic<int64_t> whole_bytes_ = 0;  // Of all the pieces whose frames are wanted.
  std::atomic<uint64_t> floor_ = 0;       // The version that every follower holds.

  absl::Mutex changing_ ABSL_ACQUIRED_BEFORE(mutex_);  // Subscriptions are stopped under this one alone.
  std::map<uint64_t, Follower> followers_ ABSL_GUARDED_BY(changing_);
  mutable absl::Mutex mutex_;
  std::map<uint64_t, std::unique_ptr<Subscription>> subscriptions_ ABSL_GUARDED_BY(mutex_);  // By first lane.
  uint64_t news_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t dropped_ ABSL_GUARDED_BY(mutex_) = 0;  // It has no frames of this version or an older one.
  std::map<const void*, uint64_t> served_ ABSL_GUARDED_BY(mutex_);  // The version that each stream has sent.
  // The last relay that fell silent, and the version that had passed then.
  std::optional<std::pair<std::string, uint64_t>> silent_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::pair<pb::Reason, uint64_t>> fallback_ ABSL_GUARDED_BY(mutex_);  // With its version.
};

}  // namespace weightsync::distribute
