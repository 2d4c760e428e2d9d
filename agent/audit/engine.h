#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "agent/audit/inventory.h"
#include "agent/plan/piece.h"
#include "agent/window/pump.h"
#include "agent/window/rank_memory.h"

namespace weightsync::audit {

// Knows what an engine rank holds: for each piece a fingerprint, or that it has none.
// One thread calls it. A piece's entry may be asked for only while no read of that piece is in a pass.
class Verifier {
 public:
  // Starts again with `pieces` pieces, none of which has a fingerprint.
  void Reset(size_t pieces) { entries_.assign(pieces, {}); }
  void Forget() { Reset(entries_.size()); }
  void Forget(size_t index) { entries_[index] = {}; }
  // The engine's own code has run, so earlier reads no longer prove anything.
  void Age() {
    for (Entry& entry : entries_) entry.proven = false;
  }

  std::optional<uint64_t> held(size_t index) const { return entries_[index].held; }
  // Whether `held` was read from the engine's memory since the last Age.
  bool proven(size_t index) const { return entries_[index].proven; }

  // Takes a write's result on trust.
  void Assume(size_t index, uint64_t fingerprint) { entries_[index] = {fingerprint, false}; }

  // The step that fingerprints a piece where it lies.
  Step Read(size_t index, const Piece& piece, window::Region&& region) {
    Forget(index);
    const auto note = [this, index](const Contents& contents) {
      entries_[index] = {contents.fingerprint, true};
      return absl::OkStatus();
    };
    return Step::Fingerprint(std::move(region), {piece.box.offset, piece.salt}, note);
  }

 private:
  struct Entry {
    std::optional<uint64_t> held;
    bool proven = false;
  };

  std::vector<Entry> entries_;
};

// An engine rank, as its auditor and its offloader see it. Used from the rank's thread.
struct Engine {
  // Asks the rank what it holds. Regions use the inventory's numbers until the next hook.
  absl::StatusOr<Inventory> List(const Spec& spec, Purpose purpose, const Wait& wait);
  // Has the client keep a spare of what it would lose with the agent: the subjects that are about to be
  // scrambled or given up, and that no sync carries. With none, it drops its spare.
  absl::Status KeepSpare(const Inventory& inventory, const Wait& wait) const;

  const RankMemory& memory;
  Verifier verifier;
  PlannedShards planned;
};

}  // namespace weightsync::audit
