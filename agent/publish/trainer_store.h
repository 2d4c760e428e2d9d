#pragma once

#include <atomic>
#include <memory>

#include "agent/kernels/kernels.h"
#include "agent/publish/bandwidth_gauge.h"
#include "agent/publish/screen.h"
#include "agent/store/frame_log.h"
#include "agent/store/store.h"
#include "agent/store/version_manifests.h"

namespace weightsync::publish {

// A lagging replica's deltas may take this fraction of the store's size.
inline constexpr int64_t kDeltaShare = 4;

// What a rank's plan has beside its blocks.
struct RankPlan {
  std::vector<pb::Copy> copies;
  pb::Quantizing quantizing;
  pb::Layout quantized;
};

// How a node takes one version in.
struct Attempt {
  bool Is(pb::PublishPlan::Changes changes) const { return plan.changes() == changes; }

  uint64_t version = 0;
  uint64_t previous = 0;  // The committed version when it began.
  pb::PublishPlan plan;
  std::optional<Tag> tag;  // That the blocks' memory was asked for under, if any was.
  uint64_t screened = 0;   // The previous version if that was screened alike, and otherwise zero.
  int64_t bandwidth = 0;   // See BandwidthGauge.
  std::shared_ptr<const store::BlockSet> blocks;
  pb::Filled refusals;                                        // Only those are set.
  std::shared_ptr<const std::map<uint64_t, RankPlan>> ranks;  // By member.
};

// What a trainer's node holds of a sync. VersionWriter fills it, and PieceServer serves it. Thread-safe.
class TrainerStore {
 public:
  // What this node's own engines ask of it.
  enum class EngineUse {
    kNone,
    kWanted,    // It holds every block, in any mode, if there is room.
    kReliedOn,  // An offloaded engine will wake from it, so it is not evicted either.
  };

  TrainerStore(const Account& account, const HostKernels& kernels, int threads, int64_t fixed_bandwidth)
      : kernels_(kernels),
        store_(account),
        deltas_(account, "the trainer's deltas"),
        bandwidth_(threads, fixed_bandwidth) {}

  // The coordinator's directives.
  void Open(const pb::OpenVersion& open);
  void Retain(const pb::Retain& retain);
  void Release() {
    absl::MutexLock lock(&mutex_);
    Clear();
  }
  // Whether a replica may still read some version from this node.
  bool needed() const { return needed_; }
  // Fails unless that version is the last that was opened.
  absl::StatusOr<Attempt> AttemptAt(uint64_t version) const;
  // An aborted attempt's stragglers may not write to the store.
  absl::Status CheckOpen(uint64_t version) const;

  void SetEngineUse(EngineUse use);
  // Gives every block its memory now, for the engines to fill.
  absl::Status ReserveForEngines(Need need);
  // Whether it has the piece at `version`, whose fingerprint is `target`, or at a newer one.
  bool Holds(const Piece& piece, uint64_t target, uint64_t version) const;
  // Takes an engine's piece of `version`, unless a publish has got there first.
  void Adopt(const Piece& piece, const ConstView& contents, uint64_t version);

  const HostKernels& kernels() const { return kernels_; }
  store::Store& store() { return store_; }
  store::FrameLog& deltas() { return deltas_; }
  store::VersionManifests& manifests() { return manifests_; }
  BandwidthGauge& bandwidth() { return bandwidth_; }
  ScreenHistory& screen_history() { return screen_history_; }

 private:
  void ProtectDeltas() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Frees what neither the last Retain nor the engines need.
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const HostKernels& kernels_;
  store::Store store_;
  store::FrameLog deltas_;
  store::VersionManifests manifests_;
  BandwidthGauge bandwidth_;
  ScreenHistory screen_history_;
  std::atomic<bool> needed_ = false;
  std::atomic<uint64_t> writable_ = 0;

  mutable absl::Mutex mutex_;  // Also guards the store's plan and memory.
  pb::Retain retain_ ABSL_GUARDED_BY(mutex_);
  Attempt attempt_ ABSL_GUARDED_BY(mutex_);
  absl::Status plan_status_ ABSL_GUARDED_BY(mutex_);
  uint64_t screened_since_ ABSL_GUARDED_BY(mutex_) = 0;  // The first version with the attempt's screening.
  EngineUse engine_use_ ABSL_GUARDED_BY(mutex_) = EngineUse::kNone;
};

}  // namespace weightsync::publish
