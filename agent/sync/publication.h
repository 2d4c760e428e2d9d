#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include "agent/sync/holdings.h"
#include "agent/sync/port.h"
#include "agent/sync/screen.h"

namespace weightsync {

// How a node takes one version in.
struct Attempt {
  uint64_t version = 0;
  uint64_t previous = 0;  // The committed version when it began.
  bool diff = false;
  bool bare = false;     // No block has memory.
  bool lasting = false;  // The store will outlast the version's delivery.
  bool marked = false;
  pb::Screening screening = pb::SCREEN_NOTHING;
  bool previous_screened = false;
  int64_t link_rate = 0;
  std::shared_ptr<const BlockSet> blocks;
  std::string unkept;
  std::string base_unkept;
};

// One rank's part of one publish: what its writers share, and what they have come to. Thread-safe.
struct Publication {
  // Fails once the version may no longer be written.
  absl::Status CheckOpen() const;

  // A step that fingerprints a box of the block, and screens it if the spec asks for that.
  absl::StatusOr<Step> StepFor(list::Op op, const StoredBlock& block, const Box& box, uint64_t salt) const;
  // How many changes to leave room for in that many of the block's elements.
  int64_t RoomFor(const StoredBlock& block, int64_t elements) const;
  // For what a rank has sent of the block, and cannot be so.
  absl::Status Rubbish(const StoredBlock& block, const char* fault) const;
  // False if the ledger refuses the frame.
  bool AddDelta(const FrameHeader& header, const std::string& frame);

  Holdings& holdings;
  const Attempt& attempt;
  const std::atomic<uint64_t>& writable;  // The version that may write to the store.
  const Port& port;
  Screen& screen;

  std::atomic<int64_t> changed = 0;
  std::atomic<int64_t> wire_bytes = 0;
  std::atomic<int64_t> undiffed = 0;
  std::atomic<bool> base_changed = false;
  std::atomic<bool> hastened = false;
  absl::Mutex mutex;
  absl::Status refusal ABSL_GUARDED_BY(mutex);
  absl::Status unkept ABSL_GUARDED_BY(mutex);  // The node has some piece in no form at all.
  std::set<uint32_t> unmarked ABSL_GUARDED_BY(mutex);
};

}  // namespace weightsync
