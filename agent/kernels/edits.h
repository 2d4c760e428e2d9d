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
  // Takes a list of positions in the dense `block`, with their new bits. Another process may be writing the
  // list, and it may hold anything. False unless the positions rise inside the block, and each element
  // differs.
  bool Take(const ConstView& block, const std::byte* positions, const std::byte* values, int64_t count);
  // The same from the differences that a Diff against the block has listed.
  bool Take(const ConstView& block, const Changes& changes);

  // Lists those that lie in `part`, a box of the block whose first element is at `origin` in the tensor.
  // Returns what they add to that part's fingerprint.
  uint64_t Select(const Box& part, const Dims& origin, uint64_t salt, Changes& changes) const;

  int64_t count() const { return count_; }

  // Writes them to the block that they were taken from.
  void Apply(std::byte* block) const;

 private:
  bool TakePositions(const ConstView& block, const void* positions, int64_t count);
  template <typename T>
  uint64_t SelectAs(const Box& part, const Dims& origin, uint64_t salt, Changes& changes) const;

  Dims strides_;
  int width_ = 0;
  int64_t count_ = 0;
  std::vector<uint32_t> positions_;  // One more than `count_`, which is past every element.
  std::vector<std::byte> before_;
  std::vector<std::byte> after_;
};

// Copies `count` positions and values that another process may be writing. False unless the positions rise,
// and lie below `elements`.
bool CopyValues(const std::byte* positions, const std::byte* values, int64_t count, int64_t elements,
                int width, Changes& changes);

}  // namespace weightsync
