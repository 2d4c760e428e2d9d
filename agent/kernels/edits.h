#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "agent/kernels/kernels.h"

namespace weightsync {

// The elements of a stored block that a new version replaces. Fingerprints are sums, so these alone give the
// new fingerprint of any part of the block. A thread reuses one object without allocating.
class Edits {
 public:
  // Takes new bits for a list of positions in the dense `block`, of at most 2^20 elements. Another process
  // may be writing the list, and it may hold anything. False unless the positions rise inside the block.
  bool Take(const View& block, const std::byte* positions, const std::byte* values, int64_t count);
  // The same for the differences that a Diff against the block has listed.
  bool Take(const View& block, const Changes& changes);

  int64_t count() const { return count_; }
  // Lists those that lie in `part`, a box of the block whose first element is at `origin` in the tensor.
  // Returns what they add to that part's fingerprint.
  uint64_t Select(const Box& part, const Dims& origin, uint64_t salt, Changes& changes);
  // Whether each one that has been selected differs from the block's element.
  bool all_change() const { return all_change_; }

  // Only this writes the block.
  void Apply() const;

 private:
  // A row of the block, as a part has it.
  struct Row {
    uint64_t key;
    uint32_t position;  // Of the part's first element in it.
    uint32_t columns;   // Zero if the part does not have the row.
  };

  void ListRows(const Box& part, const Dims& origin, uint64_t salt);
  template <typename T>
  uint64_t SelectAs(const Box& part, const Dims& origin, uint64_t salt, Changes& changes);

  View block_;
  int64_t count_ = 0;
  std::vector<uint32_t> positions_;
  std::vector<std::byte> values_;
  bool all_change_ = true;
  // Of one Select.
  std::vector<Row> rows_;
  std::vector<uint32_t> keys_;
  std::vector<uint32_t> selected_;
};

// Copies `count` positions and values that another process may be writing. False unless the positions rise,
// and lie below `elements`.
bool CopyValues(const std::byte* positions, const std::byte* values, int64_t count, int64_t elements,
                int width, Changes& changes);

}  // namespace weightsync
