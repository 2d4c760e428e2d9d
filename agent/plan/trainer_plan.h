#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "agent/plan/cover.h"
#include "agent/plan/layout.h"
#include "agent/tensor/box.h"
#include "common/spec.h"

namespace weightsync::plan {

struct Holder {
  uint32_t rank;
  uint32_t shard;
};

// A part of a tensor that some ranks each hold the whole of, cut into blocks. The `holders` share them out.
struct Holding {
  // A rank fills its blocks by tensor, and within a tensor by their number here: their turn.
  const Holder& HolderOf(int64_t turn) const { return holders[(salt + turn) % holders.size()]; }

  uint32_t number;  // It rises from one holding of a tensor to the next.
  Grid blocks;
  std::span<const Holder> holders;
  uint64_t salt;
};

struct CanonicalTensor {
  // Visits the holdings that `box` touches, in order, with blocks of `as`.
  void ForEachHolding(const Box& box, const Dtype& as, absl::FunctionRef<void(const Holding&)> visit) const;
  // Of one of the trainer's distinct boxes, the lowest rank first.
  std::span<const Holder> HoldersOf(uint32_t box) const {
    return {holders.data() + starts[box], holders.data() + starts[box + 1]};
  }

  std::string name;
  uint64_t salt = 0;
  Dims shape;
  Dtype dtype;
  // Of the trainer's distinct boxes. Box i is held by `holders` from `starts[i]` up to `starts[i + 1]`.
  Cover cover;
  std::vector<Holder> holders;
  std::vector<uint32_t> starts;
  uint32_t traits = 0;
  // Under lora.mode Adapter, it is part of the base.
  bool frozen = false;
  bool shared = true;        // The holders of a box each send a part. Otherwise the lowest rank sends it all.
  bool overlapping = false;  // Some of the distinct boxes share elements.
  bool alternate = false;    // It is published only for replicas of another spelling. See pb::Shard.
  bool optional = false;     // A replica need not have a place for it.
  std::optional<uint64_t> placement;  // If it is sent with the values that it has within another tensor.
};

// Where every element of the model is to be had. It grows with the shards, and lists no block.
struct TrainerPlan {
  // Numbers of tensors, by name. Tied names lead to the same one.
  using Index = absl::flat_hash_map<std::string, size_t>;
  struct Name {
    std::string name;
    Spellings spellings;
    std::optional<size_t> tensor;  // None if it is excluded.
  };

  std::vector<CanonicalTensor> tensors;
  Index index;              // In the trainer's own spelling.
  std::vector<Name> names;  // In all its spellings. Empty if it has only one.
  std::vector<std::string> exclude;
  absl::flat_hash_set<std::string> partly_excluded;  // The names of alternates that are left out for that.
  std::set<std::string> formats;                     // The names of those that it says its own codes are in.
  Spec::Lora lora = Spec::Lora::kNone;
  size_t ranks = 0;

  bool Excludes(const std::string& name) const { return MatchesAny(exclude, name); }
};

// Fails with a LayoutError if the ranks disagree about a tensor or leave part of it out. Ranks that hold the
// same box share its sending only if `may_share`.
absl::StatusOr<TrainerPlan> PlanTrainer(const Layouts& layouts, const std::vector<std::string>& exclude,
                                        Spec::Lora lora = Spec::Lora::kNone, bool may_share = true);

}  // namespace weightsync::plan
