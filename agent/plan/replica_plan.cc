#include "agent/plan/replica_plan.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "agent/plan/match.h"
#include "agent/tensor/wire.h"
#include "common/status.h"

namespace weightsync {
namespace {

void AddRoutes(const TrainerPlan& trainer, const Layout& layout, ReplicaPlan& plan) {
  std::vector<ReplicaPlan::Route>& routes = plan.ranks.emplace_back();
  // For each view of memory, the tensor that is written to it.
  absl::flat_hash_map<uint32_t, size_t> written;
  for (uint32_t i = 0; i < layout.shards.size(); ++i) {
    const Shard& shard = layout.shards[i];
    const auto found = trainer.index.find(shard.name);
    if (found == trainer.index.end() || shard.box.elements() == 0) continue;
    const size_t tensor = found->second;
    const auto [first, fresh] = written.try_emplace(shard.view, tensor);
    if (!fresh && first->second == tensor) continue;

    std::vector<Block>& blocks = plan.blocks[{tensor, shard.dtype.name}];
    if (blocks.empty()) blocks = trainer.tensors[tensor].Blocks(shard.dtype);
    const uint64_t salt = SaltOf(trainer.tensors[first->second].name);
    for (const Block& block : blocks) {
      if (std::optional<Box> box = Intersect(block.box, shard.box)) {
        routes.push_back({Piece(block.key, *std::move(box), salt), &block, tensor, i, !fresh});
      }
    }
  }
  std::ranges::stable_sort(routes, {},
                           [](const auto& route) { return std::pair(route.tensor, route.block->turn); });
}

}  // namespace

absl::StatusOr<ReplicaPlan> PlanReplica(const TrainerPlan& trainer, const Layouts& layouts) {
  RETURN_IF_ERROR(CheckMatch(trainer, layouts));
  ReplicaPlan plan;
  for (const auto& layout : layouts) AddRoutes(trainer, *layout, plan);
  return plan;
}

std::vector<pb::SourcePlan> PlanSources(const TrainerPlan& trainer,
                                        const std::vector<const ReplicaPlan*>& replicas) {
  std::map<std::pair<size_t, std::string>, const std::vector<Block>*> wanted;
  for (const ReplicaPlan* replica : replicas) {
    for (const auto& [key, blocks] : replica->blocks) wanted.emplace(key, &blocks);
  }

  std::vector<pb::SourcePlan> plans(trainer.ranks);
  absl::flat_hash_map<uint64_t, pb::SourceBlock*> by_key;
  const auto add = [&](const std::vector<Block>& blocks) {
    for (const Block& block : blocks) {
      pb::SourceBlock* out = by_key[block.key] = plans[block.holder.rank].add_blocks();
      out->set_key(block.key);
      ToProto(block.box, *out->mutable_box());
      out->set_salt(block.salt);
      out->set_dtype(block.dtype.name);
      out->set_width(block.dtype.width);
      out->set_shard(block.holder.shard);
    }
  };
  for (const auto& [key, blocks] : wanted) add(*blocks);
  if (replicas.empty()) {
    for (const CanonicalTensor& tensor : trainer.tensors) add(tensor.Blocks(tensor.dtype));
  }

  absl::flat_hash_set<uint64_t> pieces;
  for (const ReplicaPlan* replica : replicas) {
    for (const auto& routes : replica->ranks) {
      for (const ReplicaPlan::Route& route : routes) {
        if (pieces.insert(route.piece.id).second)
          *by_key[route.piece.block]->add_pieces() = route.piece.ToMessage();
      }
    }
  }
  return plans;
}

pb::SinkPlan PlanSink(const ReplicaPlan& replica, size_t rank, const std::vector<std::string>& nodes) {
  pb::SinkPlan plan;
  absl::flat_hash_map<std::string, uint32_t> sources;
  for (const ReplicaPlan::Route& route : replica.ranks[rank]) {
    const auto [source, added] = sources.try_emplace(nodes[route.block->holder.rank], sources.size());
    if (added) plan.add_sources(source->first);
    pb::SinkPiece* out = route.twin ? plan.add_twins() : plan.add_pieces();
    *out->mutable_piece() = route.piece.ToMessage();
    out->set_shard(route.shard);
    out->set_source(source->second);
  }
  return plan;
}

}  // namespace weightsync
