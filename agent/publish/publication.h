#pragma once

#include <atomic>
#include <cstdint>
#include <set>
#include <string>

#include "agent/publish/trainer_store.h"
#include "agent/window/rank_memory.h"

namespace weightsync::publish {

// One rank's part of one publish: what its detectors share, and what they have come to. Thread-safe.
struct Publication {
  // Fails once the version may no longer be written.
  absl::Status CheckOpen() const { return store.CheckOpen(attempt.version); }

  // A step that fingerprints a box of the block, and screens it if the spec asks for that.
  absl::StatusOr<Step> StepFor(list::Op op, const StoredBlock& block, const Box& box, uint64_t salt) const;
  // How many changes to leave room for in that many of the block's elements.
  int64_t RoomFor(const StoredBlock& block, int64_t elements) const;
  // For what a rank has sent of the block, and cannot be so.
  absl::Status BadAnswer(const StoredBlock& block, const char* fault) const;
  // False if the ledger refuses the frame.
  bool AddDelta(const delta::FrameHeader& header, const std::string& frame);

  TrainerStore& store;
  const Attempt& attempt;
  const RankMemory& memory;
  Screen screen{attempt.plan.screening(), attempt.screened, store.manifests(), store.screen_history(),
                memory};

  std::atomic<int64_t> changed = 0;
  std::atomic<int64_t> wire_bytes = 0;
  std::atomic<int64_t> undiffed = 0;
  std::atomic<bool> frozen_changed = false;
  std::atomic<bool> sent_whole = false;  // Some piece was, because the network is fast.
  absl::Mutex mutex;
  absl::Status refusal ABSL_GUARDED_BY(mutex);
  absl::Status lost ABSL_GUARDED_BY(mutex);  // The node has some piece in no form at all.
  std::set<uint32_t> unmarked ABSL_GUARDED_BY(mutex);
};

}  // namespace weightsync::publish
