#include "agent/plan/traffic.h"

#include "agent/plan/replica_plan.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::plan {
namespace {

absl::StatusOr<Layouts> LayOut(std::span<const SplitTensor> tensors, Split SplitTensor::*side,
                               int64_t ranks) {
  std::vector<pb::Layout> messages(ranks);
  for (const SplitTensor& tensor : tensors) {
    const auto [first, holders, axis, parts] = tensor.*side;
    if (first < 0 || parts < 1 || holders < parts || holders > ranks - first || axis < 0 ||
        axis >= std::ssize(tensor.shape))
      return SpecError(tensor.name, " cannot be split among those ranks.");
    const int64_t length = tensor.shape[axis];
    const int64_t each = length / parts + (length % parts != 0 ? 1 : 0);
    for (int64_t i = 0; i < holders; ++i) {
      Shard shard{tensor.name, tensor.dtype, tensor.shape, Box::Whole(tensor.shape)};
      shard.box.offset[axis] = std::min(length, i % parts * each);
      shard.box.extent[axis] = std::min(each, length - shard.box.offset[axis]);
      shard.view = messages[first + i].shards_size();
      *messages[first + i].add_shards() = shard.ToMessage();
    }
  }
  Layouts layouts;
  for (const pb::Layout& message : messages) {
    ASSIGN_OR_RETURN(Layout layout, ParseLayout(message));
    layouts.push_back(std::make_shared<Layout>(std::move(layout)));
  }
  return layouts;
}

}  // namespace

Traffic::Traffic(int64_t trainer_ranks, int64_t ranks_per_node, int64_t engine_ranks)
    : trainer_ranks_(trainer_ranks),
      ranks_per_node_(ranks_per_node),
      held_((trainer_ranks + ranks_per_node - 1) / ranks_per_node),
      blocks_(held_.size()),
      flows_(engine_ranks, std::vector<Flow>(held_.size())) {}

absl::Status Traffic::Add(std::span<const SplitTensor> tensors) {
  ASSIGN_OR_RETURN(const Layouts trainers, LayOut(tensors, &SplitTensor::trainer, trainer_ranks_));
  ASSIGN_OR_RETURN(const Layouts engines, LayOut(tensors, &SplitTensor::engine, std::ssize(flows_)));
  ASSIGN_OR_RETURN(const TrainerPlan trainer, PlanTrainer(trainers, {}));
  const absl::StatusOr<ReplicaPlan> replica = PlanReplica(trainer, engines);
  if (!replica.ok()) return LayoutError("a replica ", replica.status().message());

  for (const CanonicalTensor& tensor : trainer.tensors) {
    tensor.ForEachHolding(Box::Whole(tensor.shape), tensor.dtype, [&](const Holding& holding) {
      for (int64_t turn = 0; turn < holding.blocks.size(); ++turn) {
        const int64_t node = holding.HolderOf(turn).rank / ranks_per_node_;
        held_[node] += holding.blocks.Part(turn).elements() * tensor.dtype.width;
        ++blocks_[node];
      }
    });
  }
  for (size_t rank = 0; rank < flows_.size(); ++rank) {
    replica->ForEachPiece(rank, [&](const ReplicaPlan::PlannedPiece& planned) {
      const std::optional<Box> piece = Intersect(planned.block, planned.target.box.shard->box);
      const int64_t elements = piece ? piece->elements() : 0;
      Flow& flow = flows_[rank][planned.holder.rank / ranks_per_node_];
      flow.bytes += elements * planned.tensor.dtype.width;
      flow.elements += elements;
      ++flow.pieces;
    });
    int64_t pieces = 0;
    for (const Flow& flow : flows_[rank]) pieces += flow.pieces;
    if (pieces > kMaxRankPieces)
      return LayoutError("engine rank ", rank, " needs more than ", kMaxRankPieces,
                         " pieces, which is the limit.", kFewerPieces);
  }
  return absl::OkStatus();
}

}  // namespace weightsync::plan
