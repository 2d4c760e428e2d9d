#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "agent/plan/layout.h"
#include "common/spec.h"

namespace weightsync {

// The layouts of a trainer or a replica, by rank.
using Layouts = std::vector<std::shared_ptr<const Layout>>;

struct Holder {
  uint32_t rank;
  uint32_t shard;
};

struct Block {
  uint64_t key;
  Box box;
  uint64_t salt;
  Dtype dtype;
  Holder holder;
  // A rank fills its blocks by tensor, and within a tensor by this.
  uint32_t turn;
};

struct CanonicalTensor {
  struct Holding {
    Box box;
    std::vector<Holder> holders;
  };

  // The tensor cut into blocks of `as`. Ranks that hold the same box share its blocks out.
  std::vector<Block> Blocks(const Dtype& as) const;

  std::string name;
  Dims shape;
  Dtype dtype;
  std::vector<Holding> holdings;  // Disjoint, and together the whole tensor.
  uint32_t traits = 0;
  // Under lora.mode Adapter, it is part of the base.
  bool frozen = false;
};

// Where every element of the model is to be had.
struct TrainerPlan {
  std::vector<CanonicalTensor> tensors;
  // Tied names lead to the same tensor.
  absl::flat_hash_map<std::string, size_t> index;
  std::vector<std::string> exclude;
  Spec::Lora lora = Spec::Lora::kNone;
  size_t ranks = 0;

  bool Excludes(const std::string& name) const { return MatchesAny(exclude, name); }
};

// Fails with a LayoutError if the ranks disagree about a tensor or leave part of it out.
absl::StatusOr<TrainerPlan> PlanTrainer(const Layouts& layouts, const std::vector<std::string>& exclude,
                                        Spec::Lora lora = Spec::Lora::kNone);

}  // namespace weightsync
