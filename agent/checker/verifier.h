#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "agent/plan/piece.h"
#include "agent/window/pump.h"

namespace weightsync {

// Knows what an engine rank holds: for each piece a fingerprint, or that it has none.
// One thread calls it. A piece's entry may be asked for only while no read of that piece is in a pass.
class Verifier {
 public:
  // Nothing is known of any of `pieces` pieces.
  void Reset(size_t pieces) { entries_.assign(pieces, {}); }
  void Forget() { Reset(entries_.size()); }
  void Forget(size_t index) { entries_[index] = {}; }
  // The engine's own code has run, so earlier reads no longer prove anything.
  void Age();

  std::optional<uint64_t> held(size_t index) const { return entries_[index].held; }
  // Whether `held` was read from the engine's memory since the last Age.
  bool proven(size_t index) const { return entries_[index].proven; }

  // Takes a write's result on trust.
  void Assume(size_t index, uint64_t fingerprint) { entries_[index] = {fingerprint, false}; }

  // The step that fingerprints a piece where it lies.
  Step Read(size_t index, const Piece& piece, const Region& region);

 private:
  struct Entry {
    std::optional<uint64_t> held;
    bool proven = false;
  };

  std::vector<Entry> entries_;
};

}  // namespace weightsync
