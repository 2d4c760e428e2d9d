#pragma once

#include <cstdint>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "agent/store/store.h"
#include "agent/store/version_manifests.h"
#include "agent/window/rank_memory.h"

namespace weightsync::publish {

// What a node has seen of each tensor, in each dtype, under the present screening. Thread-safe.
class ScreenHistory {
 public:
  enum class Kind { kInfinity, kNan };

  // Whether the block's tensor holds such values on purpose: it did when it was first published.
  bool Admit(const StoredBlock& block, Kind kind);
  void NoteCommitted(const std::shared_ptr<const store::BlockSet>& blocks);
  void Clear();

 private:
  absl::Mutex mutex_;
  std::weak_ptr<const store::BlockSet> noted_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<uint64_t> committed_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<std::pair<uint64_t, Kind>> admitted_ ABSL_GUARDED_BY(mutex_);
};

// Keeps NaNs and infinities out of one rank's part of a version. The passes that read a block anyway say
// whether it holds any, and only such a block is read again, to see what they are.
class Screen {
 public:
  // `screened` is the last committed version if that was screened alike, and otherwise zero.
  Screen(pb::PublishPlan::Screening screening, uint64_t screened, const store::VersionManifests& manifests,
         ScreenHistory& history, const RankMemory& memory)
      : screening_(screening),
        screened_(screened),
        manifests_(manifests),
        history_(history),
        memory_(memory) {}

  bool on() const { return screening_ != pb::PublishPlan::SCREEN_NOTHING; }
  // Whether a step has found any that the last version may not have had, in which case the block awaits
  // Judge. `id` is the block's key, or the id of the piece that the step was on. From any thread.
  bool Suspects(const StoredBlock& block, uint64_t id, const Contents& contents);
  // Fails with a CheckError unless all that has been found is meant to be there. The pass has been drained.
  absl::Status Judge(Pass& pass);

 private:
  // `contents` is that box of the block, in the trainer's own dtype.
  absl::Status Examine(const StoredBlock& block, const Box& box, const ConstView& contents) const;

  const pb::PublishPlan::Screening screening_;
  const uint64_t screened_;
  const store::VersionManifests& manifests_;
  ScreenHistory& history_;
  const RankMemory& memory_;
  absl::Mutex mutex_;
  std::set<const StoredBlock*> suspects_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::publish
