#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "agent/kernels/kernels.h"

namespace weightsync::kernels {

// The elements of a stored block that a new version replaces. Fingerprints are sums, so these alone give the
// new fingerprint of any part of the block. A thread reuses one object without allocating.
class Edits {
 public:
  // Of a part of the block.
  struct Selection {
    const Changes& changes;  // Valid until the next call.
    uint64_t rise;           // What they add to its fingerprint.
  };

  // Takes new bits for a list of positions in the dense `block`, of at most 2^20 elements. Another process
  // may be writing the list, and it may hold anything. False unless the positions rise inside the block.
  bool Take(const View& block, const std::byte* positions, const std::byte* values, int64_t count);
  // The same for the differences that a Diff against the block has listed.
  bool Take(const View& block, const Changes& changes);

  // Writes the block, whose first element is at `origin` in the tensor. Fetching its lines takes most of the
  // time, so the old bits are read in the same pass. Patching the result backwards undoes it.
  Selection Apply(const Dims& origin, uint64_t salt);
  // After Apply: whether every edit really changed its element.
  bool all_change() const { return all_change_; }
  // After Apply: the edits that lie in a box of the block.
  Selection Select(const Box& part, uint64_t salt);

 private:
  // A row of the block, as a part has it.
  struct Row {
    uint32_t position;  // Of the part's first element in it.
    uint32_t columns;   // Zero if the part does not have the row.
  };

  // Works out what each change adds to the fingerprint under `salt_`. With kApplies, it writes it too.
  template <typename T, bool kApplies>
  void ComputeRises();
  template <typename T>
  uint64_t SelectAs(const Box& part);

  View block_;
  Changes all_;
  std::vector<std::byte> values_;
  Dims origin_;
  uint64_t salt_ = 0;
  std::vector<uint64_t> rises_;
  uint64_t rise_ = 0;
  bool all_change_ = true;
  Changes selected_;
  // Scratch.
  std::vector<uint64_t> row_keys_;
  std::vector<uint32_t> column_keys_;
  std::vector<Row> rows_;
};

// Copies `count` positions and values that another process may be writing. False unless the positions rise,
// and lie below `elements`.
bool CopyValues(const std::byte* positions, const std::byte* values, int64_t count, int64_t elements,
                int width, Changes& changes);

}  // namespace weightsync::kernels
