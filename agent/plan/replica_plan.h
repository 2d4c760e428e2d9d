#pragma once

#include <cstdint>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "agent/plan/counterparts.h"
#include "agent/plan/loader_plan.h"
#include "agent/plan/piece.h"
#include "agent/plan/trainer_plan.h"

namespace weightsync::plan {

inline constexpr char kFewerPieces[] =
    " Pieces multiply where the trainer and the engine cut a tensor along different axes. Cut it along the "
    "same axis, or among fewer ranks.";

// A box of a tensor that an engine needs, in the dtype of the shard that holds it.
struct NeededBox {
  // Boxes that agree in this are cut from the same blocks.
  std::tuple<uint32_t, uint64_t, std::string_view> cast() const {
    return {turn, tensor->salt, shard->dtype.name};
  }

  bool operator==(const NeededBox& other) const {
    return cast() == other.cast() && salt == other.salt && shard->box == other.shard->box;
  }
  template <typename H>
  friend H AbslHashValue(H state, const NeededBox& box) {
    return H::combine(std::move(state), box.tensor->salt, box.salt, box.shard->box);
  }

  const CanonicalTensor* tensor;
  uint32_t turn;  // The number of the trainer's own tensor that it is, or is made from.
  const Shard* shard;
  uint64_t salt;
};

// An upper bound on the bytes of each trainer rank's pb::SourcePlan, known before any is written.
class Load {
 public:
  explicit Load(size_t ranks) : bytes_(ranks, kFixedBytes) {}
  // With no replica.
  static Load OfOwnBlocks(const TrainerPlan& trainer);

  void AddBlocks(const CanonicalTensor& tensor, const Dtype& as);
  void AddParts(const QuantizedWeight& weight);
  // Returns how many pieces the engine's shard has.
  int64_t AddPieces(const CanonicalTensor& tensor, const Shard& shard);

  int64_t bytes(size_t rank) const { return bytes_[rank]; }

 private:
  static constexpr int64_t kFixedBytes = 1024;  // The plan's kinds, and its fields' tags and lengths.
  std::vector<int64_t> bytes_;
};

// How one replica gets the trainer's tensors. It depends on no other replica, so a joiner changes
// nobody else's pieces. It grows with the shards: a large model has millions of pieces, which are worked out
// only as they are sent.
struct ReplicaPlan {
  struct Target {
    NeededBox box;
    uint32_t shard;  // Its number on the engine rank.
    bool twin;       // See pb::EnginePlan::twins.
  };

  // One piece: the part of `block` that the target's shard holds.
  struct PlannedPiece {
    const Target& target;
    const CanonicalTensor& tensor;
    const Box& block;
    const Holder& holder;
  };

  // In the order in which the trainer fills them.
  void ForEachPiece(size_t rank, absl::FunctionRef<void(const PlannedPiece&)> visit) const;

  // Of all its ranks.
  pb::Tiers AllTiers() const;

  const TrainerPlan* trainer;
  Counterparts counterparts;
  Layouts layouts;                         // With the loader's shards.
  std::vector<std::vector<Target>> ranks;  // Each by tensor.
  std::vector<NeededBox> needed;           // Distinct, by cast.
  std::vector<int64_t> pieces;             // By rank.
  Load load;
  LoaderPlan loader;
  std::vector<pb::Tiers> tiers;  // By rank.
};

// Fails with a LayoutError unless the replica and the trainer hold the same tensors, wholly, in a number of
// pieces that is within the limits. An error follows the replica's name. `trainer` must outlive the
// plan.
absl::StatusOr<ReplicaPlan> PlanReplica(const TrainerPlan& trainer, Layouts layouts);

// Whether a replica holds exactly the trainer's tensors: all of them, wholly, in the same shapes, and in
// dtypes that they can be cast to. The LayoutError's message goes on from the replica's name.
// With `only_adapter`, it need not hold all of them.
absl::Status CheckMatch(const Counterparts& counterparts, const Layouts& replica, bool only_adapter);

}  // namespace weightsync::plan
