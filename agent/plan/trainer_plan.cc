#include "agent/plan/trainer_plan.h"

#include <algorithm>

#include "agent/plan/cover.h"
#include "agent/plan/piece.h"
#include "common/status.h"

namespace weightsync {
namespace {

// All the shards of one name.
struct Named {
  const Shard* first;
  uint32_t first_rank;
  std::vector<Holder> holders;  // Of the shards that are not empty.
  // The one earlier name whose memory every such shard is, if there is one.
  const std::string* tied_to = nullptr;
  bool frozen = true;  // On every rank.
};

absl::Status CheckAgreement(const Named& named, const Shard& shard, uint32_t rank) {
  if (shard.shape != named.first->shape) {
    return LayoutError("trainer rank ", named.first_rank, " gives ", shard.name, " the shape ",
                       ToString(named.first->shape), ", and rank ", rank, " gives it ", ToString(shard.shape),
                       ".");
  }
  if (shard.dtype != named.first->dtype) {
    return LayoutError("trainer rank ", named.first_rank, " holds ", shard.name, " in ",
                       named.first->dtype.name, ", and rank ", rank, " holds it in ", shard.dtype.name, ".");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Named>> GroupByName(const Layouts& layouts, const TrainerPlan& plan) {
  const bool merged = plan.lora == Spec::Lora::kMerged;
  std::vector<Named> names;
  absl::flat_hash_map<absl::string_view, size_t> index;
  for (uint32_t rank = 0; rank < layouts.size(); ++rank) {
    const std::vector<Shard>& shards = layouts[rank]->shards;
    for (uint32_t i = 0; i < shards.size(); ++i) {
      const Shard& shard = shards[i];
      if (merged && shard.Is(pb::Shard::ADAPTER)) continue;
      if (!index.contains(shard.name) && plan.Excludes(shard.name)) continue;
      const auto [entry, added] = index.try_emplace(shard.name, names.size());
      if (added) names.push_back({&shard, rank});
      Named& named = names[entry->second];
      RETURN_IF_ERROR(CheckAgreement(named, shard, rank));
      if (shard.box.elements() == 0) continue;

      const Shard& twin = shards[shard.view];
      // Two layers may share a base weight, and each add its own adapter to it.
      const bool apart = merged && (twin.Is(pb::Shard::ADAPTED) || shard.Is(pb::Shard::ADAPTED));
      const bool tied =
          twin.name != shard.name && twin.shape == shard.shape && twin.box == shard.box && !apart;
      named.frozen &= shard.Is(pb::Shard::FROZEN);
      const bool always = named.holders.empty() || (named.tied_to != nullptr && *named.tied_to == twin.name);
      named.tied_to = tied && always ? &twin.name : nullptr;
      named.holders.push_back({rank, i});
    }
  }
  return names;
}

absl::StatusOr<CanonicalTensor> Assemble(const Named& named, const Layouts& layouts) {
  std::vector<Box> boxes;
  std::vector<std::vector<Holder>> holders;
  absl::flat_hash_map<Box, size_t> seen;
  for (const Holder& holder : named.holders) {
    const Box& box = layouts[holder.rank]->shards[holder.shard].box;
    const auto [entry, added] = seen.try_emplace(box, boxes.size());
    if (added) {
      boxes.push_back(box);
      holders.emplace_back();
    }
    holders[entry->second].push_back(holder);
  }
  CanonicalTensor tensor{named.first->name, named.first->shape, named.first->dtype};
  if (const std::optional<Box> gap = FindGap(Box::Whole(tensor.shape), boxes)) {
    return LayoutError("no trainer rank holds ", tensor.name, ToString(*gap), ", of shape ",
                       ToString(tensor.shape),
                       ". Check the offsets of its shards, and that every rank registers its part.");
  }
  for (Part& part : Disjoint(boxes)) tensor.holdings.push_back({std::move(part.box), holders[part.of]});
  return tensor;
}

}  // namespace

std::vector<Block> CanonicalTensor::Blocks(const Dtype& as) const {
  const uint64_t salt = SaltOf(name);
  std::vector<Block> blocks;
  for (const Holding& holding : holdings) {
    uint32_t turn = 0;
    for (Box& box : Cut(holding.box, kBlockBytes / as.width)) {
      const Holder& holder = holding.holders[(salt + turn) % holding.holders.size()];
      blocks.push_back({BlockKey(salt, shape, as, box), std::move(box), salt, as, holder, turn++});
    }
  }
  return blocks;
}

absl::StatusOr<TrainerPlan> PlanTrainer(const Layouts& layouts, const std::vector<std::string>& exclude,
                                        Spec::Lora lora) {
  TrainerPlan plan{.exclude = exclude, .lora = lora, .ranks = layouts.size()};
  const absl::StatusOr<std::vector<Named>> names = GroupByName(layouts, plan);
  if (!names.ok()) return names.status();
  for (const Named& named : *names) {
    absl::StatusOr<CanonicalTensor> tensor = Assemble(named, layouts);
    if (!tensor.ok()) return tensor.status();
    tensor->traits = named.first->traits;
    tensor->frozen = lora == Spec::Lora::kAdapter && named.frozen;
    const auto tie = named.tied_to == nullptr ? plan.index.end() : plan.index.find(*named.tied_to);
    const size_t place = tie == plan.index.end() ? plan.tensors.size() : tie->second;
    plan.index[tensor->name] = place;
    if (place == plan.tensors.size()) plan.tensors.push_back(*std::move(tensor));
  }
  if (plan.tensors.empty()) {
    return LayoutError("the trainer has no tensor to sync",
                       exclude.empty() ? "." : " outside spec.transfer.exclude.");
  }
  if (std::ranges::all_of(plan.tensors, &CanonicalTensor::frozen)) {
    return LayoutError(
        "spec.lora.mode is Adapter, and the trainer has no adapter: all its tensors are frozen. Pass the "
        "PEFT model itself to the Publisher.");
  }
  return plan;
}

}  // namespace weightsync
