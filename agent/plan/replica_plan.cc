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
        routes.push_back({Piece(block.key, *std::move(box), salt), &block, tensor, i, !fresh,
                          trainer.tensors[tensor].frozen});
      }
    }
  }
  std::ranges::stable_sort(routes, {},
                           [](const auto& route) { return std::pair(route.tensor, route.block->turn); });
}

// The trained tensors that no rank has a place for, whole, and under each of their names.
absl::StatusOr<Layout> PlanLoader(const TrainerPlan& trainer, const Layouts& layouts) {
  if (trainer.lora != Spec::Lora::kAdapter)
    return LayoutError("passes load=, which needs lora.mode: Adapter.");
  std::vector<bool> placed(trainer.tensors.size());
  for (const auto& layout : layouts) {
    if (!layout->loader) return LayoutError("passes load= on some of its ranks and not on others.");
    for (const Shard& shard : layout->shards) {
      if (const auto found = trainer.index.find(shard.name); found != trainer.index.end())
        placed[found->second] = true;
    }
  }
  Layout loaded;
  for (const auto& [name, place] : std::map(trainer.index.begin(), trainer.index.end())) {
    const CanonicalTensor& tensor = trainer.tensors[place];
    if (placed[place] || tensor.frozen || (tensor.traits & pb::Shard::BUFFER) != 0) continue;
    loaded.shards.push_back({name, tensor.dtype, tensor.shape, Box::Whole(tensor.shape),
                             static_cast<uint32_t>(loaded.shards.size()), tensor.traits});
  }
  if (loaded.shards.empty()) {
    return LayoutError("passes load=, which would never be called: its target has a place for all of the ",
                       "adapter. Leave load= out, or pass a target without the adapter.");
  }
  return loaded;
}

}  // namespace

absl::StatusOr<ReplicaPlan> PlanReplica(const TrainerPlan& trainer, Layouts layouts) {
  ReplicaPlan plan;
  const bool empty = std::ranges::all_of(layouts, [](const auto& layout) { return layout->shards.empty(); });
  const bool loader = std::ranges::any_of(layouts, &Layout::loader);
  if (loader) {
    absl::StatusOr<Layout> loaded = PlanLoader(trainer, layouts);
    if (!loaded.ok()) return loaded.status();
    plan.loaded = *std::move(loaded);
    for (auto& layout : layouts) layout = std::make_shared<Layout>(Concatenate(*layout, plan.loaded));
  }
  RETURN_IF_ERROR(CheckMatch(trainer, layouts, /*only_adapter=*/loader && empty));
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
  const auto add = [&](const CanonicalTensor& tensor, const std::vector<Block>& blocks) {
    for (const Block& block : blocks) {
      pb::SourceBlock* out = by_key[block.key] = plans[block.holder.rank].add_blocks();
      out->set_key(block.key);
      ToProto(block.box, *out->mutable_box());
      out->set_salt(block.salt);
      out->set_dtype(block.dtype.name);
      out->set_width(block.dtype.width);
      out->set_shard(block.holder.shard);
      out->set_frozen(tensor.frozen);
      out->set_parameter((tensor.traits & pb::Shard::BUFFER) == 0);
    }
  };
  for (const auto& [key, blocks] : wanted) add(trainer.tensors[key.first], *blocks);
  if (replicas.empty()) {
    for (const CanonicalTensor& tensor : trainer.tensors) add(tensor, tensor.Blocks(tensor.dtype));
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
    out->set_frozen(route.frozen);
  }
  for (const Shard& shard : replica.loaded.shards) *plan.mutable_loaded()->add_shards() = shard.ToMessage();
  return plan;
}

}  // namespace weightsync
