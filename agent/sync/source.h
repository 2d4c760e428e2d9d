#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "agent/kernels/kernels.h"
#include "agent/store/frame_log.h"
#include "agent/store/journal.h"
#include "agent/store/store.h"
#include "agent/sync/port.h"

namespace weightsync {

// What a trainer's node holds of a sync. Source writes it, and Origin serves it.
struct Holdings {
  explicit Holdings(const Account& account) : store(account), deltas(account, "the trainer's deltas") {}

  Store store;
  FrameLog deltas;
  Journal journal;
};

// What one rank's part of a publish came to.
struct Published {
  pb::Done done;
  int64_t elements = 0;
  int64_t changed = 0;
  // Why some delta could not be kept, if one could not.
  std::string refusal;
};

// Takes versions in from this node's trainer ranks: fingerprints them, encodes their changes and
// keeps their bytes. The directives come from one thread, and each rank publishes from its own.
class Source {
 public:
  Source(Holdings& holdings, const Kernels& kernels) : holdings_(holdings), kernels_(kernels) {}

  void Open(const pb::OpenVersion& open);
  void Retain(const pb::Retain& retain);
  void Release();
  // Whether a replica may still read some version from this node. From any thread.
  bool needed() const { return needed_; }

  // The rank's frozen tensors have not been touched since it published `base_as_of`, unless that is zero.
  absl::StatusOr<Published> Publish(uint64_t member, const Port& port, uint64_t version, uint64_t base_as_of,
                                    const Wait& wait);

 private:
  struct Attempt {
    uint64_t version = 0;
    uint64_t previous = 0;  // The committed version when it began.
    bool diff = false;
    bool reject_non_finite = false;
    std::shared_ptr<const BlockSet> blocks;
    std::string unkept;
    std::string base_unkept;
  };
  struct Totals;
  // What became of a piece's changes.
  enum class Delta { kHeld, kDense, kRefused };

  // Gives a frozen block its fingerprints of the previous version. False if it must be read after all.
  bool CarryOver(const Attempt& attempt, const StoredBlock& block);
  absl::Status Absorb(const Attempt& attempt, const StoredBlock& block, const std::byte* slot,
                      Totals& totals);
  Delta Compare(const Attempt& attempt, const ConstView& now, const ConstView& base, const FrameLabel& label,
                Changes& changes, Totals& totals);

  Holdings& holdings_;
  const Kernels& kernels_;
  uint64_t committed_ = 0;
  uint64_t opened_ = 0;
  std::atomic<bool> needed_ = false;
  absl::Status plan_status_;
  // The version that may write to the store. An aborted attempt's stragglers may not.
  std::atomic<uint64_t> writable_ = 0;
  absl::Mutex mutex_;
  absl::StatusOr<Attempt> attempt_ ABSL_GUARDED_BY(mutex_) = Attempt();
};

}  // namespace weightsync
