#pragma once

#include <vector>

#include "agent/executor/executor.h"

namespace weightsync::executor {

// Finds the elements of an arranged task's box on the host, by a table of its rows and one of its columns.
class ArrangedBox {
 public:
  // The other methods act on this task, which outlives them.
  void Locate(const Task& task);

  // Carries out a kWrite, a kAdd or a kSet.
  void Write() const;
  // Copies the box to `dense`, in the shard's type.
  void Gather(std::byte* dense) const;

 private:
  template <bool kGathers>
  void Copy(std::byte* other, const int64_t* strides) const;

  const Task* task_ = nullptr;
  // In bytes. An element is at the sum of its row's and its column's.
  std::vector<int64_t> rows_;
  std::vector<int64_t> columns_;
  int64_t run_ = 1;  // The columns are in groups of so many, which are contiguous.
};

}  // namespace weightsync::executor
