#pragma once

#include <map>
#include <vector>

#include "agent/executor/weightsync_rank.h"
#include "tests/simulation/model.h"

namespace weightsync::simulation {

// Stands for the client's memory for an engine's loader: whole tensors that the agent writes and verifies
// before the loader sees them. They are either resident across updates, or made for each batch.
class LoaderDouble {
 public:
  struct Input {
    int tensor;
    Tensor values;
  };

  const pb::Layout& layout() const { return layout_; }
  bool resident() const { return resident_; }
  bool in_batch() const { return !resident_ && !inputs_.empty(); }

  // These two carry out the hooks of the same names.
  void Allocate(const pb::Hook::Allocate& hook);
  void BeginBatch(const pb::ShardNumbers& batch);
  void DropBatch();
  // Appends one entry for each tensor of the layout.
  void AddTableEntries(std::vector<ws_shard>& table);
  // What the loader is given: the batch, which this ends, or copies of the resident tensors.
  std::vector<Input> Take();

 private:
  Input& AddInput(int number);

  pb::Layout layout_;
  bool resident_ = false;
  std::map<int, Input> inputs_;  // By number in the layout.
};

}  // namespace weightsync::simulation
