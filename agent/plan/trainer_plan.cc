#include "agent/plan/trainer_plan.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "agent/plan/exclusion.h"
#include "agent/plan/piece.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync::plan {
namespace {

constexpr int64_t kSmallVectorBytes = 64 << 10;

// Buffers often differ from rank to rank, and a state dict does not show which its buffers are. If they
// always come from the lowest rank, a difference costs no second try and the other tensors stay shared.
bool MayWellDiffer(const CanonicalTensor& tensor) {
  return (tensor.traits & pb::Shard::BUFFER) != 0 ||
         (tensor.shape.size() == 1 &&
          (tensor.alternate || tensor.shape[0] * tensor.dtype.width <= kSmallVectorBytes));
}

// All the shards of one name.
struct Named {
  const Shard* first;
  uint32_t first_rank;
  std::vector<Holder> holders;  // Of the shards that are not empty.
  // The one earlier name whose memory every such shard is, if there is one.
  const std::string* tied_to = nullptr;
  bool frozen = true;            // On every rank.
  const Shard* outer = nullptr;  // The shard that it lies within, unless that is excluded.
};

// Tells an alternate from other tensors of its name, whose values may lie in another order. Ranks may differ
// in their later spellings, as when only one has loaded the checkpoint.
int FirstSpelling(const Shard& shard) { return std::countr_one(shard.relations().absent); }

const Shard* SyncedOuter(const Shard& shard, const Layout& layout, const Exclusion& exclusion) {
  const std::optional<Enclosure>& within = shard.relations().within;
  const Shard* outer = within ? &layout.shards[within->shard] : nullptr;
  return outer != nullptr && exclusion.Of(*outer) == Excluded::kNo ? outer : nullptr;
}

// A merge changes what is sent of one tensor, and not of those that share its memory.
void FollowOuter(const Named& named, bool merged, CanonicalTensor& tensor) {
  const std::optional<Enclosure>& within = named.first->relations().within;
  if (!within || named.outer == nullptr || (merged && named.first->Is(pb::Shard::ADAPTED))) return;
  tensor.optional = true;
  if (!merged || !named.outer->Is(pb::Shard::ADAPTED)) tensor.placement = within->placement;
}

void AddNames(const Shard& shard, std::optional<size_t> tensor, TrainerPlan& plan) {
  shard.ForEachName([&](const std::string& name, Spellings spellings) {
    plan.names.push_back({name, spellings, tensor});
  });
}

void AddExcludedNames(const Shard& shard, Excluded excluded, TrainerPlan& plan) {
  if (excluded == Excluded::kWholly) {
    AddNames(shard, std::nullopt, plan);
  } else {
    shard.ForEachName([&](const std::string& name, Spellings) { plan.partly_excluded.insert(name); });
  }
}

bool HasSpellings(const std::shared_ptr<const Layout>& layout) {
  return layout->aliases > 0 || std::ranges::any_of(layout->shards, &Shard::alternate);
}

absl::Status CheckAgreement(const Named& named, const Shard& shard, uint32_t rank) {
  const Shard& first = *named.first;
  if (shard.shape != first.shape) {
    return LayoutError("trainer rank ", named.first_rank, " gives ", shard.name, " the shape ",
                       ToString(first.shape), ", and rank ", rank, " gives it ", ToString(shard.shape), ".");
  }
  if (shard.dtype == first.dtype) return absl::OkStatus();
  return LayoutError("trainer rank ", named.first_rank, " holds ", shard.name, " in ", first.dtype.name,
                     ", and rank ", rank, " holds it in ", shard.dtype.name, ".");
}

absl::StatusOr<std::vector<Named>> GroupByName(const Layouts& layouts, bool spelt, TrainerPlan& plan) {
  constexpr size_t kExcluded = SIZE_MAX;
  const bool merged = plan.lora == Spec::Lora::kMerged;
  std::vector<Named> names;
  absl::flat_hash_map<std::pair<absl::string_view, int>, size_t> index;
  const Exclusion exclusion(plan.exclude, layouts);
  for (uint32_t rank = 0; rank < layouts.size(); ++rank) {
    const std::vector<Shard>& shards = layouts[rank]->shards;
    for (uint32_t i = 0; i < shards.size(); ++i) {
      const Shard& shard = shards[i];
      if (merged && shard.Is(pb::Shard::ADAPTER)) continue;
      if (shard.Is(merged ? pb::Shard::QUANTIZED : pb::Shard::DEQUANTIZED)) continue;
      const auto [entry, added] = index.try_emplace({shard.name, FirstSpelling(shard)}, names.size());
      if (const Excluded excluded = added ? exclusion.Of(shard) : Excluded::kNo; excluded != Excluded::kNo) {
        entry->second = kExcluded;
        if (spelt) AddExcludedNames(shard, excluded, plan);
      }
      if (entry->second == kExcluded) continue;
      if (added)
        names.push_back(
            {.first = &shard, .first_rank = rank, .outer = SyncedOuter(shard, *layouts[rank], exclusion)});
      if (names.size() > kMaxTensors) {
        return LayoutError("the trainer has more than ", kMaxTensors,
                           " tensors, which is the limit. Register small ones together, or add some to "
                           "spec.transfer.exclude.");
      }
      Named& named = names[entry->second];
      RETURN_IF_ERROR(CheckAgreement(named, shard, rank));
      if (shard.box.elements() == 0) continue;

      const Shard& twin = shards[shard.view];
      // Two layers may share a base weight, and each add its own adapter to it.
      const bool apart = merged && (twin.Is(pb::Shard::ADAPTED) || shard.Is(pb::Shard::ADAPTED));
      const bool tied = twin.name != shard.name && twin.shape == shard.shape && twin.box == shard.box &&
                        !apart && !shard.alternate() && !twin.alternate();
      named.frozen &= shard.Is(pb::Shard::FROZEN);
      const bool always = named.holders.empty() || (named.tied_to != nullptr && *named.tied_to == twin.name);
      named.tied_to = tied && always ? &twin.name : nullptr;
      named.holders.push_back({rank, i});
    }
  }
  return names;
}

absl::StatusOr<CanonicalTensor> Assemble(Named& named, const Layouts& layouts, Surveyor& surveyor) {
  const Shard& first = *named.first;
  const uint64_t salt =
      SaltOf(first.alternate() ? absl::StrCat(first.name, "\n", FirstSpelling(first)) : first.name);
  CanonicalTensor tensor{first.name, salt, first.shape, first.dtype};
  tensor.alternate = first.alternate();
  tensor.optional = first.Is(pb::Shard::OPTIONAL);
  tensor.holders = std::move(named.holders);
  const auto box_of = [&](const Holder& holder) -> const Box& {
    return layouts[holder.rank]->shards[holder.shard].box;
  };
  const auto before = [&](const Holder& a, const Holder& b) { return box_of(a) < box_of(b); };
  if (!std::ranges::is_sorted(tensor.holders, before)) std::ranges::stable_sort(tensor.holders, before);
  std::vector<const Box*> boxes;
  int64_t uncovered = Product(tensor.shape);
  for (uint32_t i = 0; i < tensor.holders.size(); ++i) {
    const Box& box = box_of(tensor.holders[i]);
    if (!boxes.empty() && *boxes.back() == box) continue;
    boxes.push_back(&box);
    tensor.starts.push_back(i);
    if (!tensor.overlapping) tensor.overlapping = (uncovered -= box.elements()) < 0;
  }
  tensor.starts.push_back(tensor.holders.size());

  Survey survey = surveyor.Run(tensor.shape, boxes);
  if (survey.tangled) return LayoutError("the trainer's shards of ", tensor.name, kTangled);
  if (survey.gap) {
    return LayoutError("no trainer rank holds ", tensor.name, ToString(*survey.gap), ", of shape ",
                       ToString(tensor.shape),
                       ". Check the offsets of its shards, and that every rank registers its part.");
  }
  tensor.cover = std::move(survey.cover);
  return tensor;
}

}  // namespace

void CanonicalTensor::ForEachHolding(const Box& box, const Dtype& as,
                                     absl::FunctionRef<void(const Holding&)> visit) const {
  cover.ForEachPart(shape, box, [&](const Cover::Part& part) {
    visit({part.number, Grid(part.box, kBlockBytes / as.width),
           shared ? HoldersOf(part.of) : HoldersOf(part.of).first(1), salt});
  });
}

absl::StatusOr<TrainerPlan> PlanTrainer(const Layouts& layouts, const std::vector<std::string>& exclude,
                                        Spec::Lora lora, bool may_share) {
  TrainerPlan plan{.exclude = exclude, .lora = lora, .ranks = layouts.size()};
  for (const auto& layout : layouts) {
    for (const auto& format : layout->formats) plan.formats.insert(format->message().name());
  }
  const bool spelt = std::ranges::any_of(layouts, HasSpellings);
  ASSIGN_OR_RETURN(std::vector<Named> names, GroupByName(layouts, spelt, plan));
  plan.tensors.reserve(names.size());
  plan.index.reserve(names.size());
  Surveyor surveyor;
  for (Named& named : names) {
    absl::StatusOr<CanonicalTensor> assembled = Assemble(named, layouts, surveyor);
    if (!assembled.ok() && named.first->alternate()) continue;  // Some rank does not know that spelling.
    ASSIGN_OR_RETURN(CanonicalTensor tensor, std::move(assembled));
    tensor.traits = named.first->traits;
    FollowOuter(named, lora == Spec::Lora::kMerged, tensor);
    tensor.frozen = lora == Spec::Lora::kAdapter && named.frozen;
    tensor.shared = may_share && !MayWellDiffer(tensor);
    const auto tie = named.tied_to == nullptr ? plan.index.end() : plan.index.find(*named.tied_to);
    const size_t place = tie == plan.index.end() ? plan.tensors.size() : tie->second;
    if (!tensor.alternate) plan.index[tensor.name] = place;
    if (spelt) AddNames(*named.first, place, plan);
    if (place == plan.tensors.size()) plan.tensors.push_back(std::move(tensor));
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

}  // namespace weightsync::plan
