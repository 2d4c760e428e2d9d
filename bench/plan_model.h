// The layouts of a model built like DeepSeek-V3, under the names of its checkpoint.

#pragma once

#include <cstdint>

#include "window.pb.h"

namespace weightsync::bench {

// These are Kimi-K2's sizes.
struct Model {
  int layers = 61;
  int dense_layers = 1;  // The first, which have no experts.
  int experts = 384;
  int heads = 64;
  int vocabulary = 163840;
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
