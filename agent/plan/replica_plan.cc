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
// A part of a quantised weight, or the two entries of one of its outputs, beside its name.
constexpr int64_t kQuantizedEntryBytes = 256;

// `own` is how many of the rank's shards are not the loader's.
void AddToTiers(const ReplicaPlan::Target& target, size_t own, pb::Tiers& tiers) {
  const Shard& shard = *target.box.shard;
  const int64_t bytes = target.twin ? 0 : shard.bytes();
  if (target.shard < own) {
    tiers.set_in_place_bytes(tiers.in_place_bytes() + bytes);
    if (shard.Is(pb::Shard::ARRANGED)) tiers.set_arranged_bytes(tiers.arranged_bytes() + bytes);
  } else if (shard.relations().slice) {
    tiers.set_slices_bytes(tiers.slices_bytes() + bytes);
  } else {
    tiers.set_loader_bytes(tiers.loader_bytes() + bytes);
  }
}

// Lists the next rank's targets, and counts their pieces without keeping any. `counts` has the number of
// pieces of each box that the earlier ranks need.
absl::Status AddRank(const Layout& layout, absl::flat_hash_map<NeededBox, int64_t>& counts,
                     ReplicaPlan& plan) {
  const TrainerPlan& trainer = *plan.trainer;
  const Counterparts& counterparts = plan.counterparts;
  constexpr uint32_t kUnwritten = UINT32_MAX;
  const size_t rank = plan.ranks.size();
  std::vector<ReplicaPlan::Target>& targets = plan.ranks.emplace_back();
  std::vector<uint32_t> written(layout.shards.size(), kUnwritten);  // The tensor of each view of memory.
  int64_t& pieces = plan.pieces.emplace_back();
  int64_t packed_bytes = 0;
  for (uint32_t i = 0; i < layout.shards.size(); ++i) {
    const Shard& shard = layout.shards[i];
    const std::optional<size_t> source = counterparts.SourceOf(shard);
    if (!source || shard.box.elements() == 0 || IsLoaders(trainer, shard)) continue;
    const auto tensor = static_cast<uint32_t>(*source);
    uint32_t& first = written[shard.view];
    if (first == tensor) continue;
    const bool twin = first != kUnwritten;
    if (!twin) first = tensor;

    const NeededBox box{&counterparts.tensor(tensor), counterparts.OriginOf(tensor), &shard,
                        counterparts.tensor(first).salt};
    targets.push_back({box, i, twin});
    const auto [entry, added] = counts.try_emplace(box);
    int64_t& count = entry->second;
    if (added) {
      plan.needed.push_back(box);
      count = plan.load.AddPieces(*box.tensor, shard);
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
  std::ranges::stable_sort(
      targets, {}, [](const auto& target) { return std::pair(target.box.turn, target.box.tensor->salt); });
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

void Load::AddParts(const QuantizedWeight& weight) {
  const int64_t entries = std::ssize(weight.outputs) + 2;
  weight.ForEachPart([&](const Box&, std::span<const Holder> holders) {
    for (const Holder& holder : holders)
      bytes_[holder.rank] += entries * (kQuantizedEntryBytes + std::ssize(weight.name));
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
    const CanonicalTensor& tensor = *next->box.tensor;
    crossings.clear();
    turns.clear();
    for (; next != targets.end() && next->box.tensor == &tensor; ++next) {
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

pb::Tiers ReplicaPlan::AllTiers() const {
  pb::Tiers all;
  for (const pb::Tiers& own : tiers) {
    pb::Tiers sums = own;
    sums.set_in_place_bytes(own.in_place_bytes() + all.in_place_bytes());
    sums.set_arranged_bytes(own.arranged_bytes() + all.arranged_bytes());
    sums.set_slices_bytes(own.slices_bytes() + all.slices_bytes());
    sums.set_loader_bytes(own.loader_bytes() + all.loader_bytes());
    all.MergeFrom(sums);
  }
  return all;
}

absl::StatusOr<ReplicaPlan> PlanReplica(const TrainerPlan& trainer, Layouts layouts) {
  ASSIGN_OR_RETURN(Counterparts counterparts, Counterparts::Create(trainer, layouts));
  ReplicaPlan plan{.trainer = &trainer, .counterparts = std::move(counterparts), .load = Load(trainer.ranks)};
  const bool empty = std::ranges::all_of(layouts, [](const auto& layout) { return layout->shards.empty(); });
  const bool loader = std::ranges::any_of(layouts, &Layout::loader);
  std::vector<size_t> own_shards;
  for (const auto& layout : layouts) own_shards.push_back(layout->shards.size());
  if (std::ranges::any_of(layouts, &Layout::loads)) {
    ASSIGN_OR_RETURN(plan.loader, PlanLoader(plan.counterparts, layouts));
    for (size_t rank = 0; rank < layouts.size(); ++rank)
      layouts[rank] = std::make_shared<Layout>(Concatenate(*layouts[rank], plan.loader.InputOf(rank)));
  }
  if (absl::Status matched = CheckMatch(plan.counterparts, layouts, /*only_adapter=*/loader && empty);
      !matched.ok()) {
    const std::string& unproducible = layouts.front()->unproducible;
    if (unproducible.empty()) return matched;
    return LayoutError(matched.message(), " The trainer cannot quantise for it: ", unproducible);
  }
  plan.layouts = std::move(layouts);
  absl::flat_hash_map<NeededBox, int64_t> counts;
  int64_t all_pieces = 0;
  for (const auto& layout : plan.layouts) {
    RETURN_IF_ERROR(AddRank(*layout, counts, plan));
    pb::Tiers tiers = layout->reasons;
    for (const ReplicaPlan::Target& target : plan.ranks.back())
      AddToTiers(target, own_shards[plan.tiers.size()], tiers);
    plan.tiers.push_back(std::move(tiers));
    if ((all_pieces += plan.pieces.back()) > kMaxReplicaPieces)
      return LayoutError("needs more than ", kMaxReplicaPieces, " pieces, which is the limit.", kFewerPieces);
  }

  std::ranges::stable_sort(plan.needed, {}, &NeededBox::cast);
  for (size_t i = 0; i < plan.needed.size(); ++i) {
    const NeededBox& box = plan.needed[i];
    if (i == 0 || plan.needed[i - 1].cast() != box.cast()) plan.load.AddBlocks(*box.tensor, box.shard->dtype);
  }
  for (const QuantizedWeight& weight : plan.counterparts.quantized()) plan.load.AddParts(weight);
  return plan;
}

}  // namespace weightsync::plan
