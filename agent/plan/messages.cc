#include "agent/plan/messages.h"

#include <algorithm>
#include <span>

#include "absl/container/flat_hash_set.h"
#include "agent/plan/copies.h"
#include "agent/plan/piece_list.h"

namespace weightsync::plan {
namespace {

// Makes `piece` the part of `block` that is needed, which is not empty. It reuses the piece's memory.
void CutPiece(uint64_t key, const Box& block, const NeededBox& needed, Piece& piece) {
  const Box& box = needed.shard->box;
  piece.box.offset.resize(block.offset.size());
  piece.box.extent.resize(block.offset.size());
  for (size_t axis = 0; axis < block.offset.size(); ++axis) {
    const int64_t begin = piece.box.offset[axis] = std::max(block.offset[axis], box.offset[axis]);
    piece.box.extent[axis] =
        std::min(block.offset[axis] + block.extent[axis], box.offset[axis] + box.extent[axis]) - begin;
  }
  piece.block = key;
  piece.salt = needed.salt;
  piece.width = needed.shard->dtype.width;
}

class SourceWriter {
 public:
  SourceWriter(const Layouts& layouts, std::vector<pb::SourcePlan> plans)
      : plans_(std::move(plans)),
        blocks_(plans_.size()),
        pieces_(plans_.size()),
        quantizing_(layouts, plans_) {}

  // Call it before any of the weight's outputs is written.
  void Quantize(const QuantizedWeight& weight) { quantizing_.Add(weight); }

  // All the tensor's blocks of `as`, each with its pieces of `needed`.
  void Write(const CanonicalTensor& tensor, const Dtype& as, std::span<const NeededBox> needed) {
    crossings_.clear();
    for (uint32_t i = 0; i < needed.size(); ++i) {
      const Box& box = needed[i].shard->box;
      tensor.ForEachHolding(box, as, [&](const Holding& holding) {
        holding.blocks.ForEachPart(box,
                                   [&](int64_t turn) { crossings_.emplace_back(holding.number, turn, i); });
      });
    }
    std::ranges::sort(crossings_);
    auto next = crossings_.cbegin();
    tensor.ForEachHolding(Box::Whole(tensor.shape), as, [&](const Holding& holding) {
      for (int64_t turn = 0; turn < holding.blocks.size(); ++turn) {
        const auto first = next;
        next = std::lower_bound(first, crossings_.cend(), Crossing(holding.number, turn + 1, 0));
        Piece block{0, holding.blocks.Part(turn), tensor.salt, as.width};
        block.block = BlockKey(tensor.salt, tensor.shape, as, block.box);
        const Holder& holder = holding.HolderOf(turn);
        const uint32_t rank = holder.rank;
        blocks_[rank].Add(block);
        plans_[rank].add_shards(quantizing_.ShardOf(tensor, holder));
        plans_[rank].add_kind_of_block(KindOf(tensor, as, plans_[rank]));
        plans_[rank].add_piece_counts(WritePieces(block, {first, next}, needed, pieces_[rank]));
      }
    });
  }

  std::vector<pb::SourcePlan> Take() {
    for (size_t rank = 0; rank < plans_.size(); ++rank) {
      plans_[rank].set_blocks(blocks_[rank].Take());
      plans_[rank].set_pieces(pieces_[rank].Take());
    }
    return std::move(plans_);
  }

 private:
  // A holding, the turn of one of its blocks, and a needed box that touches that block.
  using Crossing = std::tuple<uint32_t, uint32_t, uint32_t>;

  static int KindOf(const CanonicalTensor& tensor, const Dtype& as, pb::SourcePlan& plan) {
    const bool parameter = (tensor.traits & pb::Shard::BUFFER) == 0;
    for (int i = 0; i < plan.kinds_size(); ++i) {
      const pb::SourcePlan::Kind& kind = plan.kinds(i);
      if (kind.dtype() == as.name && kind.frozen() == tensor.frozen && kind.parameter() == parameter)
        return i;
    }
    pb::SourcePlan::Kind& kind = *plan.add_kinds();
    kind.set_dtype(as.name);
    kind.set_frozen(tensor.frozen);
    kind.set_parameter(parameter);
    return plan.kinds_size() - 1;
  }

  // Returns how many there are. Different boxes may have the same part of a block.
  size_t WritePieces(const Piece& block, std::span<const Crossing> crossings,
                     std::span<const NeededBox> needed, PiecePacker& out) {
    ids_.clear();
    for (const auto& [holding, turn, box] : crossings) {
      CutPiece(block.block, block.box, needed[box], piece_);
      if (crossings.size() == 1 || ids_.insert(PieceId(piece_.block, piece_.box, piece_.salt)).second)
        out.Add(piece_);
    }
    return crossings.size() == 1 ? 1 : ids_.size();
  }

  std::vector<pb::SourcePlan> plans_;  // By rank, like `blocks_` and `pieces_`.
  std::vector<PiecePacker> blocks_;
  std::vector<PiecePacker> pieces_;
  QuantizingWriter quantizing_;
  std::vector<Crossing> crossings_;
  absl::flat_hash_set<uint64_t> ids_;
  Piece piece_{};
};

}  // namespace

std::vector<pb::SourcePlan> PlanSources(const TrainerPlan& trainer, const Layouts& layouts,
                                        const std::vector<const ReplicaPlan*>& replicas) {
  SourceWriter writer(layouts, PlanCopies(trainer, layouts));
  if (replicas.empty()) {
    for (const CanonicalTensor& tensor : trainer.tensors) {
      if (!tensor.alternate) writer.Write(tensor, tensor.dtype, {});
    }
  }
  std::vector<NeededBox> needed;
  for (const ReplicaPlan* replica : replicas) {
    needed.insert(needed.end(), replica->needed.begin(), replica->needed.end());
    for (const QuantizedWeight& weight : replica->counterparts.quantized()) writer.Quantize(weight);
  }
  if (replicas.size() > 1) std::ranges::stable_sort(needed, {}, &NeededBox::cast);
  for (auto first = needed.begin(); first != needed.end();) {
    const auto last =
        std::find_if(first, needed.end(), [&](const NeededBox& box) { return box.cast() != first->cast(); });
    writer.Write(*first->tensor, first->shard->dtype, {first, last});
    first = last;
  }
  return writer.Take();
}

pb::EnginePlan PlanEngine(const ReplicaPlan& replica, size_t rank, const pb::CommitRecord& commit) {
  // One part for each trainer node, and then one for the twins from each.
  const int nodes = commit.nodes_size();
  std::vector<std::pair<PiecePacker, pb::EnginePlan::Part>> parts(2 * nodes);
  Piece piece{};
  replica.ForEachPiece(rank, [&](const ReplicaPlan::PlannedPiece& planned) {
    const auto& [target, tensor, block, holder] = planned;
    auto& [packer, part] =
        parts[commit.node_of_rank(static_cast<int>(holder.rank)) + (target.twin ? nodes : 0)];
    CutPiece(BlockKey(tensor.salt, tensor.shape, target.box.shard->dtype, block), block, target.box, piece);
    packer.Add(piece);
    part.add_shards(target.shard);
  });
  pb::EnginePlan plan;
  for (int i = 0; i < 2 * nodes; ++i) {
    // Lanes start at different nodes, so that they do not all queue at the first.
    const int node = static_cast<int>((i + replica.layouts[rank]->hash % nodes) % nodes);
    auto& [packer, part] = parts[node + (i < nodes ? 0 : nodes)];
    if (part.shards().empty()) continue;
    part.set_source(commit.nodes(node));
    part.set_pieces(packer.Take());
    part.mutable_pieces()->shrink_to_fit();
    *(i < nodes ? plan.add_parts() : plan.add_twins()) = std::move(part);
  }
  for (const ReplicaPlan::Target& target : replica.ranks[rank]) {
    if (target.box.tensor->frozen) plan.add_frozen_shards(target.shard);
  }
  for (const Shard& shard : replica.loader.InputOf(rank).shards)
    *plan.mutable_loaded()->add_shards() = shard.ToMessage();
  plan.set_loading(replica.loader.loading);
  *plan.mutable_tiers() = replica.tiers[rank];
  return plan;
}

}  // namespace weightsync::plan
