#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "agent/plan/load.h"
#include "agent/plan/loader_plan.h"
#include "agent/plan/piece.h"
#include "agent/plan/trainer_plan.h"

namespace weightsync {

inline constexpr char kFewerPieces[] =
    " Pieces multiply where the trainer and the engine cut a tensor along different axes. Cut it along the "
    "same axis, or among fewer ranks.";

// A box of a tensor that an engine needs, in the dtype of the shard that holds it.
struct Want {
  // Wants that agree in this are cut from the same blocks.
  std::pair<uint32_t, std::string_view> cast() const { return {tensor, shard->dtype.name}; }

  bool operator==(const Want& other) const {
    return cast() == other.cast() && salt == other.salt && shard->box == other.shard->box;
  }
  template <typename H>
  friend H AbslHashValue(H state, const Want& want) {
    return H::combine(std::move(state), want.tensor, want.salt, want.shard->box);
  }

  uint32_t tensor;
  const Shard* shard;
  uint64_t salt;
};

// How one replica gets the trainer's tensors. It depends on no other replica, so a joiner changes
// nobody else's pieces. It grows with the shards: a large model has millions of pieces, which are worked out
// only as they are sent.
struct ReplicaPlan {
  struct Target {
    Want want;
    uint32_t shard;  // Its number on the engine rank.
    bool twin;       // See pb::SinkPlan::twins.
  };

  // One piece: the part of `block` that the target's shard holds.
  struct Route {
    const Target& target;
    const CanonicalTensor& tensor;
    const Box& block;
    const Holder& holder;
  };

  // In the order in which the trainer fills them.
  void ForEachRoute(size_t rank, absl::FunctionRef<void(const Route&)> visit) const;

  const TrainerPlan* trainer;
  Layouts layouts;                         // With the loader's shards.
  std::vector<std::vector<Target>> ranks;  // Each by tensor.
  std::vector<Want> wants;                 // Distinct, by cast.
  int64_t pieces = 0;                      // Over all ranks.
  Load load;
  LoaderPlan loader;
};

// Fails with a LayoutError unless the replica and the trainer hold the same tensors, wholly, in a number of
// pieces that is within the limits. The message goes on from the replica's name. `trainer` must outlive the
// plan.
absl::StatusOr<ReplicaPlan> PlanReplica(const TrainerPlan& trainer, Layouts layouts);

}  // namespace weightsync
