// The layouts of a model with Kimi-K2's shapes, under the names of its checkpoint.

#pragma once

#include <cstdint>

#include "window.pb.h"

namespace weightsync::bench {

struct Model {
  int layers = 61;
  int experts = 384;
};

// How a trainer or an engine shards it. Each pipeline stage has an equal share of the ranks. Within a stage,
// ranks that the cuts leave over hold duplicates.
struct Sharding {
  int ranks;
  int stages;
  int tensor;         // Attention, the dense and shared MLPs and the embeddings are cut this many ways.
  int expert_groups;  // Whole experts are dealt among this many groups of ranks,
  int expert_tensor;  // and each is cut among the ranks of its group.
  bool fsdp = false;  // In place of all that, every rank holds some rows of every tensor.
};

pb::Layout LayoutOf(const Model& model, const Sharding& sharding, int rank);

}  // namespace weightsync::bench
