#include "agent/plan/replica_plan.h"

#include <algorithm>

#include "agent/plan/piece_list.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::plan {
namespace {

// A block's shard, kind and count of pieces, and its salt in both lists.
constexpr int64_t kBlockColumnsBytes = 24;
constexpr int64_t kShardNumberBytes = 3;

// Lists the next rank's targets, and counts their pieces without keeping any. `counts` has the number of
// pieces of each box that the earlier ranks need.
absl::Status AddRank(const Layout& layout, absl::flat_hash_map<NeededBox, int64_t>& counts,
                     ReplicaPlan& plan) {
  const TrainerPlan& trainer = *plan.trainer;
  constexpr uint32_t kUnwritten = UINT32_MAX;
  const size_t rank = plan.ranks.size();
  std::vector<ReplicaPlan::Target>& targets = plan.ranks.emplace_back();
  std::vector<uint32_t> written(layout.shards.size(), kUnwritten);  // The tensor of each view of memory.
  int64_t& pieces = plan.pieces.emplace_back();
  int64_t packed_bytes = 0;
  for (uint32_t i = 0; i < layout.shards.size(); ++i) {
    const Shard& shard = layout.shards[i];
    const std::optional<size_t> source = plan.counterparts.SourceOf(shard);
    if (!source || shard.box.elements() == 0 || IsLoaders(trainer, shard)) continue;
    const auto tensor = static_cast<uint32_t>(*source);
    uint32_t& first = written[shard.view];
    if (first == tensor) continue;
    const bool twin = first != kUnwritten;
    if (!twin) first = tensor;

    const NeededBox box{tensor, &shard, trainer.tensors[first].salt};
    targets.push_back({box, i, twin});
    const auto [entry, added] = counts.try_emplace(box);
    int64_t& count = entry->second;
    if (added) {
      plan.needed.push_back(box);
      count = plan.load.AddPieces(trainer.tensors[tensor], shard);
    }
    pieces += count;
    packed_bytes += count * (MostPackedBytes(shard.shape) + kShardNumberBytes);
    if (pieces > kMaxRankPieces || packed_bytes > kMaxMessageBytes) {
      return LayoutError("needs more than ",
                         pieces > kMaxRankPieces ? absl::StrCat(kMaxRankPieces)
                                                 : HumanBytes(kMaxMessageBytes) + " to list its",
                         " pieces on rank ", rank, ", which is the limit; it is passed at ", shard.name, ".",
                         kFewerPieces);
    }
  }
  std::ranges::stable_sort(targets, {}, [](const auto& target) { return target.box.tensor; });
  return absl::OkStatus();
}

}  // namespace

Load Load::OfOwnBlocks(const TrainerPlan& trainer) {
  Load load(trainer.ranks);
  for (const CanonicalTensor& tensor : trainer.tensors) {
    if (!tensor.alternate) load.AddBlocks(tensor, tensor.dtype);
  }
  return load;
}

void Load::AddBlocks(const CanonicalTensor& tensor, const Dtype& as) {
  const int64_t each = kBlockColumnsBytes + MostPackedBytes(tensor.shape);
  tensor.ForEachHolding(Box::Whole(tensor.shape), as, [&](const Holding& holding) {
    for (int64_t turn = 0; turn < holding.blocks.size(); ++turn) bytes_[holding.HolderOf(turn).rank] += each;
  });
}

int64_t Load::AddPieces(const CanonicalTensor& tensor, const Shard& shard) {
  const int64_t each = MostPackedBytes(tensor.shape);
  int64_t pieces = 0;
  tensor.ForEachHolding(shard.box, shard.dtype, [&](const Holding& holding) {
    holding.blocks.ForEachPart(shard.box, [&](int64_t turn) {
      bytes_[holding.HolderOf(turn).rank] += each;
      ++pieces;
    });
  });
  return pieces;
}

void ReplicaPlan::ForEachPiece(size_t rank, absl::FunctionRef<void(const PlannedPiece&)> visit) const {
  std::vector<std::pair<const Target*, Holding>> crossings;
  std::vector<std::pair<uint32_t, uint32_t>> turns;  // Each with its crossing.
  const std::vector<Target>& targets = ranks[rank];
  for (auto next = targets.begin(); next != targets.end();) {
    const uint32_t place = next->box.tensor;
    const CanonicalTensor& tensor = trainer->tensors[place];
    crossings.clear();
    turns.clear();
    for (; next != targets.end() && next->box.tensor == place; ++next) {
      const Shard& shard = *next->box.shard;
      tensor.ForEachHolding(shard.box, shard.dtype, [&](const Holding& holding) {
        holding.blocks.ForEachPart(shard.box,
                                   [&](int64_t turn) { turns.emplace_back(turn, crossings.size()); });
        crossings.emplace_back(&*next, holding);
      });
    }
    std::ranges::sort(turns);
    for (const auto& [turn, crossing] : turns) {
      const auto& [target, holding] = crossings[crossing];
      const Box block = holding.blocks.Part(turn);
      visit({*target, tensor, block, holding.HolderOf(turn)});
    }
  }
}

absl::StatusOr<ReplicaPlan> PlanReplica(const TrainerPlan& trainer, Layouts layouts) {
  ReplicaPlan plan{
      .trainer = &trainer, .counterparts = Counterparts(trainer, layouts), .load = Load(trainer.ranks)};
  const bool empty = std::ranges::all_of(layouts, [](const auto& layout) { return layout->shards.empty(); });
  const bool loader = std::ranges::any_of(layouts, &Layout::loader);
  if (loader) {
    ASSIGN_OR_RETURN(plan.loader, PlanLoader(plan.counterparts, layouts));
    for (auto& layout : layouts) layout = std::make_shared<Layout>(Concatenate(*layout, plan.loader.tensors));
  }
  RETURN_IF_ERROR(CheckMatch(plan.counterparts, layouts, /*only_adapter=*/loader && empty));
  plan.layouts = std::move(layouts);
  absl::flat_hash_map<NeededBox, int64_t> counts;
  int64_t all_pieces = 0;
  for (const auto& layout : plan.layouts) {
    RETURN_IF_ERROR(AddRank(*layout, counts, plan));
    if ((all_pieces += plan.pieces.back()) > kMaxReplicaPieces)
      return LayoutError("needs more than ", kMaxReplicaPieces, " pieces, which is the limit.", kFewerPieces);
  }

  std::ranges::stable_sort(plan.needed, {}, &NeededBox::cast);
  for (size_t i = 0; i < plan.needed.size(); ++i) {
    const NeededBox& box = plan.needed[i];
    if (i == 0 || plan.needed[i - 1].cast() != box.cast())
      plan.load.AddBlocks(trainer.tensors[box.tensor], box.shard->dtype);
  }
  return plan;
}

}  // namespace weightsync::plan
