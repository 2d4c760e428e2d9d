#pragma once

#include <cstdint>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "agent/store/journal.h"
#include "agent/store/store.h"
#include "agent/sync/port.h"

namespace weightsync {

// The tensors that hold infinities on purpose, such as masks, by their salts. Thread-safe.
class InfinityTables {
 public:
  // Whether the tensor is one. It becomes one if this is the first that is seen of the block.
  bool Admit(uint64_t salt, bool first_sight);

 private:
  absl::Mutex mutex_;
  absl::flat_hash_set<uint64_t> salts_ ABSL_GUARDED_BY(mutex_);
};

// Keeps NaNs and infinities out of one rank's part of a version. The passes that read a block anyway say
// whether it holds any, and only such a block is read again, to see what they are.
class Screen {
 public:
  // `screened` is the last committed version if that was screened too, and otherwise zero.
  Screen(pb::Screening screening, uint64_t screened, const Journal& journal, InfinityTables& tables,
         const Port& port)
      : screening_(screening), screened_(screened), journal_(journal), tables_(tables), port_(port) {}

  bool Covers(const StoredBlock& block) const { return screening_ != pb::SCREEN_NOTHING && block.parameter; }
  // Whether a step on the block has found any, in which case the block awaits Judge. From any thread.
  bool Suspects(const StoredBlock& block, const Contents& contents);
  // Fails with a CheckError unless all that has been found is meant to be there. The pass has been drained.
  absl::Status Judge(Pass& pass);

 private:
  // `contents` is that box of the block, in the trainer's own dtype.
  absl::Status Examine(const StoredBlock& block, const Box& box, const ConstView& contents) const;

  const pb::Screening screening_;
  const uint64_t screened_;
  const Journal& journal_;
  InfinityTables& tables_;
  const Port& port_;
  absl::Mutex mutex_;
  std::set<const StoredBlock*> suspects_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync
