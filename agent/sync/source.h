#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "agent/kernels/kernels.h"
#include "agent/store/frame_log.h"
#include "agent/store/journal.h"
#include "agent/store/store.h"
#include "agent/sync/link_gauge.h"
#include "agent/sync/port.h"

namespace weightsync {

// What a trainer's node holds of a sync. Source writes it, and Origin serves it.
struct Holdings {
  Holdings(const Account& account, int threads, int64_t link_rate)
      : store(account), deltas(account, "the trainer's deltas"), link(threads, link_rate) {}

  Store store;
  FrameLog deltas;
  Journal journal;
  LinkGauge link;
};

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
  Source(Holdings& holdings, const Kernels& kernels) : holdings_(holdings), kernels_(kernels) {}

  void Open(const pb::OpenVersion& open);
  void Retain(const pb::Retain& retain);
  void Release();
  // Whether a replica may still read some version from this node. From any thread.
  bool needed() const { return needed_; }

  // Each shard that the member is to fill, with each dtype that it fills it in.
  std::vector<std::pair<uint32_t, std::string>> Casts(uint64_t member) const;
  // The rank's frozen tensors have not been touched since it published `base_as_of`, unless that is zero.
  absl::StatusOr<Published> Publish(uint64_t member, const Port& port, uint64_t version, uint64_t base_as_of,
                                    const pb::Marks& marks, const Wait& wait);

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
  void Adopt(const Piece& piece, const Contents& contents, uint64_t version);

 private:
  struct Attempt {
    uint64_t version = 0;
    uint64_t previous = 0;  // The committed version when it began.
    bool diff = false;
    bool bare = false;     // No block has memory.
    bool lasting = false;  // The store will outlast the version's delivery.
    bool marked = false;
    bool reject_non_finite = false;
    bool base_checked = false;  // What `reject_non_finite` asks for was done for the previous version too.
    int64_t link_rate = 0;
    std::shared_ptr<const BlockSet> blocks;
    std::string unkept;
    std::string base_unkept;
  };
  struct Totals;
  // What became of a piece's changes.
  enum class Delta { kHeld, kDense, kRefused };

  // Gives a frozen block its fingerprints of the previous version. False if it must be read after all.
  bool CarryOver(const Attempt& attempt, const StoredBlock& block);
  // `contents` has the block's fingerprint if WantsWhole. `marks` is null unless the slot has them.
  absl::Status Absorb(const Attempt& attempt, const StoredBlock& block, const Contents& contents,
                      const std::byte* marks, Totals& totals);
  // With `patch`, `base` is brought up to date if the delta is held.
  Delta Compare(const Attempt& attempt, const Contents& contents, const View& base, bool patch,
                const FrameLabel& label, Changes& changes, Totals& totals);
  // The AdamW detector's part of Absorb, for a piece whose fingerprint is in `entry`.
  void EncodeMarked(const Attempt& attempt, const StoredBlock& block, const Piece& piece,
                    const std::byte* slot, const std::byte* marks, bool stored, Journal::Entry& entry,
                    Totals& totals);
  // Frees what neither the last Retain nor the engines need.
  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(keeping_);

  Holdings& holdings_;
  const Kernels& kernels_;
  absl::Mutex keeping_ ABSL_ACQUIRED_BEFORE(mutex_);  // Also guards the store's plan and memory.
  pb::Retain retain_ ABSL_GUARDED_BY(keeping_);
  uint64_t opened_ ABSL_GUARDED_BY(keeping_) = 0;
  bool snapshot_ ABSL_GUARDED_BY(keeping_) = false;  // The last version opened asked for a store.
  bool rejecting_ ABSL_GUARDED_BY(keeping_) = false;
  bool kept_ ABSL_GUARDED_BY(keeping_) = false;
  absl::Status plan_status_ ABSL_GUARDED_BY(keeping_);
  std::atomic<bool> needed_ = false;
  // The version that may write to the store. An aborted attempt's stragglers may not.
  std::atomic<uint64_t> writable_ = 0;
  mutable absl::Mutex mutex_;
  absl::StatusOr<Attempt> attempt_ ABSL_GUARDED_BY(mutex_) = Attempt();
};

}  // namespace weightsync
