#include "agent/plan/replica_plan.h"

#include <algorithm>
#include <tuple>

#include "agent/plan/match.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync {
namespace {

// Lists each rank's targets, and counts their pieces without keeping any.
class Router {
 public:
  explicit Router(ReplicaPlan& plan) : plan_(plan), trainer_(*plan.trainer) {}

  absl::Status AddRank(const Layout& layout) {
    constexpr uint32_t kUnwritten = UINT32_MAX;
    const size_t rank = plan_.ranks.size();
    std::vector<ReplicaPlan::Target>& targets = plan_.ranks.emplace_back();
    std::vector<uint32_t> written(layout.shards.size(), kUnwritten);  // The tensor of each view of memory.
    int64_t pieces = 0;
    for (uint32_t i = 0; i < layout.shards.size(); ++i) {
      const Shard& shard = layout.shards[i];
      const auto found = trainer_.index.find(shard.name);
      if (found == trainer_.index.end() || shard.box.elements() == 0 || IsLoaders(trainer_, shard)) continue;
      const auto tensor = static_cast<uint32_t>(found->second);
      uint32_t& first = written[shard.view];
      if (first == tensor) continue;
      const bool twin = first != kUnwritten;
      if (!twin) first = tensor;

      const Want want{tensor, &shard, trainer_.tensors[first].salt};
      targets.push_back({want, i, twin});
      pieces += CountPieces(want);
      if (pieces > kMaxRankPieces) {
        return LayoutError("needs more than ", kMaxRankPieces, " pieces on rank ", rank,
                           ", which is the limit; it is passed at ", shard.name, ".", kFewerPieces);
      }
    }
    plan_.pieces += pieces;
    if (plan_.pieces > kMaxReplicaPieces)
      return LayoutError("needs more than ", kMaxReplicaPieces, " pieces, which is the limit.", kFewerPieces);
    std::ranges::stable_sort(targets, {}, [](const auto& target) { return target.want.tensor; });
    return absl::OkStatus();
  }

 private:
  int64_t CountPieces(const Want& want) {
    const auto [entry, added] = counts_.try_emplace(want);
    if (added) {
      plan_.wants.push_back(want);
      entry->second = plan_.load.AddPieces(trainer_.tensors[want.tensor], *want.shard);
    }
    return entry->second;
  }

  ReplicaPlan& plan_;
  const TrainerPlan& trainer_;
  absl::flat_hash_map<Want, int64_t> counts_;
};

}  // namespace

void ReplicaPlan::ForEachRoute(size_t rank, absl::FunctionRef<void(const Route&)> visit) const {
  std::vector<std::pair<const Target*, Holding>> crossings;
  std::vector<std::pair<uint32_t, uint32_t>> turns;  // Each with its crossing.
  const std::vector<Target>& targets = ranks[rank];
  for (auto next = targets.begin(); next != targets.end();) {
    const uint32_t place = next->want.tensor;
    const CanonicalTensor& tensor = trainer->tensors[place];
    crossings.clear();
    turns.clear();
    for (; next != targets.end() && next->want.tensor == place; ++next) {
      const Shard& shard = *next->want.shard;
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
  ReplicaPlan plan{.trainer = &trainer, .load = Load(trainer.ranks)};
  const bool empty = std::ranges::all_of(layouts, [](const auto& layout) { return layout->shards.empty(); });
  const bool loader = std::ranges::any_of(layouts, &Layout::loader);
  if (loader) {
    absl::StatusOr<LoaderPlan> loaded = PlanLoader(trainer, layouts);
    if (!loaded.ok()) return loaded.status();
    plan.loader = *std::move(loaded);
    for (auto& layout : layouts) layout = std::make_shared<Layout>(Concatenate(*layout, plan.loader.tensors));
  }
  RETURN_IF_ERROR(CheckMatch(trainer, layouts, /*only_adapter=*/loader && empty));
  plan.layouts = std::move(layouts);
  Router router(plan);
  for (const auto& layout : plan.layouts) RETURN_IF_ERROR(router.AddRank(*layout));

  std::ranges::stable_sort(plan.wants, {}, &Want::cast);
  for (size_t i = 0; i < plan.wants.size(); ++i) {
    const Want& want = plan.wants[i];
    if (i == 0 || plan.wants[i - 1].cast() != want.cast())
      plan.load.AddBlocks(trainer.tensors[want.tensor], want.shard->dtype);
  }
  return plan;
}

}  // namespace weightsync
