#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "agent/kernels/kernels.h"
#include "agent/sync/publication.h"

namespace weightsync {

// What one rank's part of a publish came to.
struct Published {
  pb::Done done;
  int64_t elements = 0;
  int64_t changed = 0;
  // Why some delta could not be kept, if one could not.
  std::string refusal;
  bool deferred = false;  // Nothing has been read yet.
};

// Takes versions in from this node's trainer ranks: fingerprints them, encodes their changes and
// keeps their bytes. Thread-safe.
class Source {
 public:
  Source(Holdings& holdings, const HostKernels& kernels) : holdings_(holdings), kernels_(kernels) {}

  void Open(const pb::OpenVersion& open);
  void Retain(const pb::Retain& retain);
  void Release();
  // Whether a replica may still read some version from this node. From any thread.
  bool needed() const { return needed_; }

  // The member's blocks are to lie there.
  void SetNumaNode(uint64_t member, std::optional<uint32_t> node) {
    holdings_.store.SetNumaNode(member, node);
  }

  // Each shard that the member is to fill, with each dtype that it fills it in.
  std::vector<std::pair<uint32_t, std::string>> Casts(uint64_t member) const;
  absl::StatusOr<Published> Publish(uint64_t member, const Port& port, uint64_t version,
                                    const pb::Marks& marks, const Wait& wait);
  // Fingerprints what other ranks hold too, into `done`.
  absl::Status SumCopies(uint64_t member, const Port& port, const Wait& wait, pb::Done& done) const;

  // What Publish would come to, if this node keeps nothing of `version` and so need not read it yet.
  std::optional<Published> Defer(uint64_t member, uint64_t version) const;
  // Once such a version is delivered, gives the blocks their fingerprints, for later joiners. It reads only
  // what no fetch has.
  absl::Status Complete(uint64_t member, const Port& port, uint64_t version, const Wait& wait);

  // While this node's engines want a base, the store holds every block, in any mode.
  void SetKept(bool kept);
  // Gives it the memory now, for them to fill.
  absl::Status ReserveKept();
  // Whether it has the piece at `version`, whose fingerprint is `target`, or at a newer one.
  bool Holds(const Piece& piece, uint64_t target, uint64_t version) const;
  // Takes an engine's piece of `version`, unless a publish has got there first.
  void Adopt(const Piece& piece, const ConstView& contents, uint64_t version);

 private:
  // The member's frozen blocks in which every element is as in the previous version.
  absl::StatusOr<absl::flat_hash_set<const StoredBlock*>> FindUnchanged(uint64_t member,
                                                                        Publication& publication,
                                                                        const Wait& wait) const;
  // Gives a frozen block its fingerprints of the previous version. False if it must be read after all.
  bool CarryOver(const Attempt& attempt, const StoredBlock& block);
  // Frees what neither the last Retain nor the engines need.
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(keeping_);

  Holdings& holdings_;
  const HostKernels& kernels_;
  ScreenHistory history_;
  absl::Mutex keeping_ ABSL_ACQUIRED_BEFORE(mutex_);  // Also guards the store's plan and memory.
  pb::Retain retain_ ABSL_GUARDED_BY(keeping_);
  uint64_t opened_ ABSL_GUARDED_BY(keeping_) = 0;
  bool snapshot_ ABSL_GUARDED_BY(keeping_) = false;  // The last version opened asked for a store.
  pb::Screening screening_ ABSL_GUARDED_BY(keeping_) = pb::SCREEN_NOTHING;  // Of the last version opened.
  uint64_t screened_since_ ABSL_GUARDED_BY(keeping_) = 0;  // The first version that was opened with that.
  bool kept_ ABSL_GUARDED_BY(keeping_) = false;
  absl::Status plan_status_ ABSL_GUARDED_BY(keeping_);
  std::atomic<bool> needed_ = false;
  // The version that may write to the store. An aborted attempt's stragglers may not.
  std::atomic<uint64_t> writable_ = 0;
  mutable absl::Mutex mutex_;
  absl::StatusOr<Attempt> attempt_ ABSL_GUARDED_BY(mutex_) = Attempt();
  absl::flat_hash_map<uint64_t, std::vector<pb::Copy>> copies_ ABSL_GUARDED_BY(mutex_);  // By member.
};

}  // namespace weightsync
