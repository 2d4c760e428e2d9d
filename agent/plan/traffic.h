#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "agent/plan/layout.h"

namespace weightsync::plan {

// Who holds a tensor. Rank `first + i` has part `i % parts` along `axis`, as torch.chunk
// cuts.
struct Split {
  int64_t first;
  int64_t ranks;
  int64_t axis;
  int64_t parts;
};

struct SplitTensor {
  std::string name;
  Dims shape;
  Dtype dtype;  // The engine's.
  Split trainer;
  Split engine;
};

// Adds up what the planner makes of a model, a few tensors at a time, so that it never holds a large plan.
class Traffic {
 public:
  struct Flow {
    int64_t bytes = 0;
    int64_t elements = 0;
    int64_t pieces = 0;
  };

  // The trainer's ranks fill its nodes in order.
  Traffic(int64_t trainer_ranks, int64_t ranks_per_node, int64_t engine_ranks);

  // Fails as a join or a publish would.
  absl::Status Add(std::span<const SplitTensor> tensors);

  // The bytes of each trainer node's blocks, and their number.
  const std::vector<int64_t>& held() const { return held_; }
  const std::vector<int64_t>& blocks() const { return blocks_; }
  // By engine rank, and then by trainer node.
  const std::vector<std::vector<Flow>>& flows() const { return flows_; }

 private:
  int64_t trainer_ranks_;
  int64_t ranks_per_node_;
  std::vector<int64_t> held_;
  std::vector<int64_t> blocks_;
  std::vector<std::vector<Flow>> flows_;
};

}  // namespace weightsync::plan
