#include "agent/plan/loader_plan.h"

#include <array>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::plan {
namespace {

// A few small tensors beside a model that is written in place are not worth a host copy on the node.
constexpr int64_t kMostResidentBytes = 16 << 20;

// Where a replica's ranks want the trainer's tensors.
struct Places {
  std::vector<bool> in_place;                            // By tensor.
  absl::flat_hash_map<absl::string_view, Dtype> loaded;  // By name.
  absl::flat_hash_set<absl::string_view> declined;       // Names that the engine takes nothing for.
  bool lists_wanted = false;                             // So it is known what the loader needs.
  bool wants_optional = false;
};

absl::StatusOr<Places> FindPlaces(const Counterparts& counterparts, const Layouts& layouts) {
  const TrainerPlan& trainer = counterparts.trainer();
  Places places{std::vector<bool>(counterparts.tensors())};
  for (const auto& layout : layouts) {
    if (layout->loader != layouts.front()->loader)
      return LayoutError("passes load= on some of its ranks and not on others.");
    if (layout->loader_dtype != layouts.front()->loader_dtype)
      return LayoutError("passes another load_dtype= on some of its ranks than on others.");
    for (const Shard& shard : layout->shards) {
      places.lists_wanted |= shard.Is(pb::Shard::WANTED);
      places.wants_optional |= shard.Is(pb::Shard::WANTED) && shard.Is(pb::Shard::OPTIONAL);
      const std::string* name = counterparts.NameOf(shard);
      const std::optional<size_t> source = counterparts.SourceOf(shard);
      if (name != nullptr && !source) places.declined.insert(*name);
      if (name == nullptr || !source) continue;
      const Dims& shape = counterparts.tensor(*source).shape;
      // A loader may well take part of a tensor that is too large, or leave part of its own unwritten.
      if (shard.Is(pb::Shard::WANTED) && shard.shape != shape) {
        return LayoutError("loads ", shard.name, " in the shape ", ToString(shard.shape),
                           ", and the trainer gives it ", ToString(shape),
                           ". Were both started from the same model?");
      }
      if (IsLoaders(trainer, shard) && !shard.relations().slice) {
        places.loaded.try_emplace(*name, shard.dtype);
      } else {
        places.in_place[*source] = true;
      }
    }
  }
  return places;
}

std::optional<uint32_t> StageOf(const Shard& shard) {
  const std::optional<Slice>& slice = shard.relations().slice;
  return slice ? std::optional(slice->stage) : std::nullopt;
}

absl::StatusOr<Layout> PlanSlices(const Counterparts& counterparts, const Layout& layout) {
  Layout slices;
  std::map<uint32_t, std::array<const Shard*, 2>> stages;  // A slice with no source, and one that has one.
  for (uint32_t i = 0; i < layout.shards.size(); ++i) {
    const Shard& shard = layout.shards[i];
    const std::optional<Slice>& slice = shard.relations().slice;
    const std::string* name = counterparts.NameOf(shard);
    if (!slice || name == nullptr) continue;
    if (counterparts.trainer().lora == Spec::Lora::kAdapter) {
      return LayoutError(
          "takes ", shard.name,
          " as a slice, which spec.lora.mode: Adapter cannot check. Pass the target {}, or use Merged.");
    }
    const bool sourced = counterparts.SourceOf(shard).has_value();
    // CheckMatch speaks of any other that has no source.
    if (!sourced && !counterparts.Excludes(shard) && !shard.Is(pb::Shard::OPTIONAL)) continue;
    auto& stage = stages[slice->stage];
    stage[sourced ? 1 : 0] = &shard;
    if (stage[0] != nullptr && stage[1] != nullptr) {
      return LayoutError("computes with ", stage[0]->name, " and ", stage[1]->name,
                         " together, and the first is not synced. Sync both, or exclude both.");
    }
    if (!sourced) continue;
    const auto related = std::make_shared<Relations>(Relations{.slice = Slice{slice->box, slice->stage, i}});
    slices.shards.push_back({*name, shard.dtype, shard.shape, slice->box, 0, 0, related});
  }
  std::ranges::stable_sort(slices.shards, {}, StageOf);
  for (uint32_t i = 0; i < slices.shards.size(); ++i) slices.shards[i].view = i;
  return slices;
}

// Whole tensors, in the order of their names.
Layout PlanWhole(const Counterparts& counterparts, const Places& places, const Layout& first) {
  const TrainerPlan& trainer = counterparts.trainer();
  const bool adapter = trainer.lora == Spec::Lora::kAdapter;
  Layout whole;
  std::vector<Shard>& shards = whole.shards;
  for (const auto& [name, place] : std::map(counterparts.index().begin(), counterparts.index().end())) {
    const CanonicalTensor& tensor = counterparts.tensor(place);
    const bool buffer = (tensor.traits & pb::Shard::BUFFER) != 0;
    const auto loaded = places.loaded.find(name);
    const bool named = loaded != places.loaded.end();
    const bool unwanted = places.in_place[place] || places.declined.contains(name) ||
                          (places.lists_wanted && (tensor.traits & pb::Shard::OPTIONAL) != 0);
    if ((unwanted && !named) || (adapter && (tensor.frozen || buffer))) continue;
    Shard shard{name,
                tensor.dtype,
                tensor.shape,
                Box::Whole(tensor.shape),
                static_cast<uint32_t>(shards.size()),
                tensor.traits};
    if (!counterparts.SourceOf(shard)) continue;
    if (IsPlainFloat(shard.dtype) && !counterparts.IsQuantized(name)) {
      if (!buffer) shard.dtype = first.loader_dtype.value_or(shard.dtype);
      if (named && IsPlainFloat(loaded->second)) shard.dtype = loaded->second;
    }
    shards.push_back(std::move(shard));
  }
  return whole;
}

}  // namespace

std::vector<LoaderBatch> CutIntoBatches(std::span<const Shard> tensors) {
  int64_t total = 0;
  for (const Shard& tensor : tensors) total += tensor.bytes();
  const int64_t most = std::clamp<int64_t>(total / 32, 1 << 20, 64 << 20);
  std::vector<LoaderBatch> batches;
  for (uint32_t i = 0, end = 0; i < tensors.size(); i = end) {
    const std::optional<uint32_t> stage = StageOf(tensors[i]);
    int64_t bytes = tensors[i].bytes();
    for (end = i + 1; stage && end < tensors.size() && StageOf(tensors[end]) == stage; ++end)
      bytes += tensors[end].bytes();
    if (batches.empty() || (!stage && StageOf(tensors[i - 1])) ||
        (batches.back().bytes > 0 && batches.back().bytes + bytes > most))
      batches.push_back({i, i, 0});
    batches.back().end = end;
    batches.back().bytes += bytes;
  }
  return batches;
}

absl::StatusOr<LoaderPlan> PlanLoader(const Counterparts& counterparts, const Layouts& layouts) {
  const TrainerPlan& trainer = counterparts.trainer();
  ASSIGN_OR_RETURN(const Places places, FindPlaces(counterparts, layouts));
  const bool adapter = trainer.lora == Spec::Lora::kAdapter;
  const bool loader = layouts.front()->loader;
  LoaderPlan plan;
  bool sliced = false;
  for (const auto& layout : layouts) {
    ASSIGN_OR_RETURN(plan.slices.emplace_back(), PlanSlices(counterparts, *layout));
    sliced |= !plan.slices.back().shards.empty();
  }
  if (loader) plan.tensors = PlanWhole(counterparts, places, *layouts.front());
  const std::vector<Shard>& shards = plan.tensors.shards;
  int64_t bytes = 0;
  int64_t listed_bytes = 0;
  for (const Shard& shard : shards) {
    bytes += shard.bytes();
    listed_bytes += static_cast<int64_t>(shard.ToMessage().ByteSizeLong());
  }
  if (loader && shards.empty() && !places.wants_optional) {
    return LayoutError("passes load=, which would never be called: its target has a place for all of the ",
                       adapter ? "adapter" : "model", ". Leave load= out, or pass a target without the ",
                       adapter ? "adapter." : "tensors that the loader is to take.");
  }
  if (listed_bytes > kMaxMessageBytes / 2 || std::ssize(shards) * std::ssize(layouts) > kMaxReplicaPieces) {
    return LayoutError("passes load= for ", shards.size(), " tensors on each of ", layouts.size(),
                       " ranks, which is more than a plan can list. Give its target a place for them.");
  }
  const bool few =
      shards.empty() || (bytes <= kMostResidentBytes && std::ranges::count(places.in_place, true) > 0);
  plan.loading = adapter          ? pb::EnginePlan::ADAPTER
                 : few && !sliced ? pb::EnginePlan::RESIDENT
                                  : pb::EnginePlan::BATCHED;
  if (plan.loading != pb::EnginePlan::BATCHED) return plan;
  for (size_t rank = 0; rank < (sliced ? layouts.size() : 1); ++rank) {
    for (const LoaderBatch& batch : CutIntoBatches(plan.InputOf(rank).shards))
      plan.batch_bytes = std::max(plan.batch_bytes, batch.bytes);
  }
  return plan;
}

}  // namespace weightsync::plan
