#include "agent/plan/loader_plan.h"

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
  Places places{std::vector<bool>(trainer.tensors.size())};
  for (const auto& layout : layouts) {
    if (!layout->loader) return LayoutError("passes load= on some of its ranks and not on others.");
    if (layout->loader_dtype != layouts.front()->loader_dtype)
      return LayoutError("passes another load_dtype= on some of its ranks than on others.");
    for (const Shard& shard : layout->shards) {
      places.lists_wanted |= shard.Is(pb::Shard::WANTED);
      places.wants_optional |= shard.Is(pb::Shard::WANTED) && shard.Is(pb::Shard::OPTIONAL);
      const std::string* name = counterparts.NameOf(shard);
      const std::optional<size_t> source = counterparts.SourceOf(shard);
      if (name != nullptr && !source) places.declined.insert(*name);
      if (name == nullptr || !source) continue;
      const Dims& shape = trainer.tensors[*source].shape;
      // A loader may well take part of a tensor that is too large, or leave part of its own unwritten.
      if (shard.Is(pb::Shard::WANTED) && shard.shape != shape) {
        return LayoutError("loads ", shard.name, " in the shape ", ToString(shard.shape),
                           ", and the trainer gives it ", ToString(shape),
                           ". Were both started from the same model?");
      }
      if (IsLoaders(trainer, shard)) {
        places.loaded.try_emplace(*name, shard.dtype);
      } else {
        places.in_place[*source] = true;
      }
    }
  }
  return places;
}

}  // namespace

std::vector<LoaderBatch> CutIntoBatches(std::span<const Shard> tensors) {
  int64_t total = 0;
  for (const Shard& tensor : tensors) total += tensor.bytes();
  const int64_t most = std::clamp<int64_t>(total / 32, 1 << 20, 64 << 20);
  std::vector<LoaderBatch> batches;
  for (uint32_t i = 0; i < tensors.size(); ++i) {
    const int64_t bytes = tensors[i].bytes();
    if (batches.empty() || (batches.back().bytes > 0 && batches.back().bytes + bytes > most))
      batches.push_back({i, i, 0});
    ++batches.back().end;
    batches.back().bytes += bytes;
  }
  return batches;
}

absl::StatusOr<LoaderPlan> PlanLoader(const Counterparts& counterparts, const Layouts& layouts) {
  const TrainerPlan& trainer = counterparts.trainer();
  ASSIGN_OR_RETURN(const Places places, FindPlaces(counterparts, layouts));
  const bool adapter = trainer.lora == Spec::Lora::kAdapter;
  LoaderPlan plan;
  std::vector<Shard>& shards = plan.tensors.shards;
  int64_t bytes = 0;
  int64_t listed_bytes = 0;
  for (const auto& [name, place] : std::map(counterparts.index().begin(), counterparts.index().end())) {
    const CanonicalTensor& tensor = trainer.tensors[place];
    const bool buffer = (tensor.traits & pb::Shard::BUFFER) != 0;
    const auto loaded = places.loaded.find(name);
    const bool named = loaded != places.loaded.end();
    const bool unwanted = places.in_place[place] || places.declined.contains(name) ||
                          (places.lists_wanted && (tensor.traits & pb::Shard::OPTIONAL) != 0);
    if ((unwanted && !named) || (adapter && (tensor.frozen || buffer)) || trainer.Excludes(name)) continue;
    Dtype dtype = tensor.dtype;
    if (IsPlainFloat(dtype) && !buffer) dtype = layouts.front()->loader_dtype.value_or(dtype);
    if (IsPlainFloat(dtype) && named && IsPlainFloat(loaded->second)) dtype = loaded->second;
    shards.push_back({name, dtype, tensor.shape, Box::Whole(tensor.shape),
                      static_cast<uint32_t>(shards.size()), tensor.traits});
    bytes += shards.back().bytes();
    listed_bytes += static_cast<int64_t>(shards.back().ToMessage().ByteSizeLong());
  }
  if (shards.empty() && places.wants_optional) return LoaderPlan{.loading = pb::EnginePlan::RESIDENT};
  if (shards.empty()) {
    return LayoutError("passes load=, which would never be called: its target has a place for all of the ",
                       adapter ? "adapter" : "model", ". Leave load= out, or pass a target without the ",
                       adapter ? "adapter." : "tensors that the loader is to take.");
  }
  if (listed_bytes > kMaxMessageBytes / 2 || std::ssize(shards) * std::ssize(layouts) > kMaxReplicaPieces) {
    return LayoutError("passes load= for ", shards.size(), " tensors on each of ", layouts.size(),
                       " ranks, which is more than a plan can list. Give its target a place for them.");
  }
  const bool few = bytes <= kMostResidentBytes && std::ranges::count(places.in_place, true) > 0;
  plan.loading = adapter ? pb::EnginePlan::ADAPTER : few ? pb::EnginePlan::RESIDENT : pb::EnginePlan::BATCHED;
  if (plan.loading == pb::EnginePlan::BATCHED)
    plan.batch_bytes = std::ranges::max(CutIntoBatches(shards), {}, &LoaderBatch::bytes).bytes;
  return plan;
}

}  // namespace weightsync::plan
