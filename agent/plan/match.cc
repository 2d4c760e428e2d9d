#include "absl/strings/match.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "agent/plan/cover.h"
#include "agent/plan/loader_plan.h"
#include "agent/plan/replica_plan.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::plan {
namespace {

absl::Status CheckShard(const CanonicalTensor& tensor, const Shard& shard) {
  // Before the shape, which quantising often changes too.
  if (shard.dtype != tensor.dtype && !(IsPlainFloat(shard.dtype) && IsPlainFloat(tensor.dtype))) {
    return LayoutError(
        "holds ", shard.name, " in ", shard.dtype.name, ", and the trainer holds it in ", tensor.dtype.name,
        ". Only 16-, 32- and 64-bit floats are cast",
        absl::StartsWith(shard.dtype.name, "float8") ? "; a cast to an 8-bit float would lose its scales"
                                                     : "",
        IsPlainFloat(tensor.dtype) ? ". For an engine that quantises, pass its own loader as load=." : ".");
  }
  if (shard.shape != tensor.shape) {
    return LayoutError("gives ", shard.name, " the shape ", ToString(shard.shape),
                       ", and the trainer gives it ", ToString(tensor.shape),
                       ". Were both started from the same model? A rank that holds part of a tensor must "
                       "register it as a Shard, with its offset and the "
                       "whole tensor's shape.");
  }
  return absl::OkStatus();
}

// Sorts a replica's shards by whether the trainer has a tensor of their name.
struct Census {
  // The boxes that the replica holds under one of the trainer's names.
  struct Held {
    const Shard* first;
    std::vector<const Box*> boxes;
  };

  absl::Status Add(const Layout& layout) {
    std::vector<const Shard*> written(layout.shards.size());  // By view.
    std::vector<const Shard*> unmatched;
    absl::Status aliasing;
    for (const Shard& shard : layout.shards) {
      const auto found = trainer.index.find(shard.name);
      if (IsLoaders(trainer, shard)) {
        if (shard.Is(pb::Shard::WANTED) && found == trainer.index.end()) others[shard.name].untied = true;
        if (shard.Is(pb::Shard::WANTED) && shard.Is(pb::Shard::DUMMY)) dummies.insert(shard.name);
        continue;
      }
      if (found == trainer.index.end()) {
        unmatched.push_back(&shard);
        continue;
      }
      RETURN_IF_ERROR(CheckShard(trainer.tensors[found->second], shard));
      reached[found->second] = true;
      const auto [place, added] = places.try_emplace(&found->first, held.size());
      if (added) held.push_back({&shard});
      if (shard.box.elements() > 0) held[place->second].boxes.push_back(&shard.box);

      const Shard*& first = written[shard.view];
      if (first == nullptr) first = &shard;
      if (aliasing.ok() && first->box != shard.box) {
        aliasing = LayoutError("holds ", first->name, ToString(first->box), " and ", shard.name,
                               ToString(shard.box), " in the same memory.");
      }
    }
    for (const Shard* shard : unmatched) {
      if (shard->Is(pb::Shard::DUMMY) && shard->box.elements() > 0) dummies.insert(shard->name);
      Ties& ties = others[shard->name];
      if (shard->box.elements() > 0) (written[shard->view] != nullptr ? ties.tied : ties.untied) = true;
    }
    return aliasing;
  }

  // The replica's names that nothing would be written to, sorted. A name that is tied to one of the trainer's
  // is written through that one, as the head is when a checkpoint leaves it out.
  std::vector<std::string> Unknown() const {
    std::vector<std::string> unknown;
    for (const auto& [view, ties] : others) {
      if (ties.tied && !ties.untied) continue;
      if (std::string name(view); dummies.contains(view) || !trainer.Excludes(name))
        unknown.push_back(std::move(name));
    }
    std::ranges::sort(unknown);
    return unknown;
  }

  // Whether some shard of a name is tied, and whether some is not.
  struct Ties {
    bool tied = false;
    bool untied = false;
  };

  const TrainerPlan& trainer;
  std::vector<bool> reached = std::vector<bool>(trainer.tensors.size());  // By tensor.
  std::vector<Held> held;
  absl::flat_hash_map<const std::string*, size_t> places;  // In `held`, by key of the trainer's index.
  absl::flat_hash_map<absl::string_view, Ties> others;
  absl::flat_hash_set<absl::string_view> dummies;  // Among `others`.
};

}  // namespace

absl::Status CheckMatch(const TrainerPlan& trainer, const Layouts& replica, bool only_adapter) {
  Census census{trainer};
  for (const auto& layout : replica) RETURN_IF_ERROR(census.Add(*layout));

  std::vector<std::string> lacking;
  bool lacks_adapter = false;
  for (size_t i = 0; i < trainer.tensors.size(); ++i) {
    if (census.reached[i] || only_adapter) continue;
    lacking.push_back(trainer.tensors[i].name);
    lacks_adapter |= (trainer.tensors[i].traits & pb::Shard::ADAPTER) != 0;
  }
  if (const std::vector<std::string> unknown = census.Unknown(); !unknown.empty()) {
    if (census.dummies.contains(unknown.front())) {
      return LayoutError("started on dummy weights, and ", Listed(unknown), " would stay random: ",
                         trainer.Excludes(unknown.front())
                             ? "take it out of spec.transfer.exclude"
                             : "no trainer rank holds it. Register it on the trainer",
                         ", or start the engine from its checkpoint.", Suggestion(unknown.front(), lacking));
    }
    return LayoutError("needs ", Listed(unknown), ", which no trainer rank holds.",
                       Suggestion(unknown.front(), lacking),
                       trainer.lora == Spec::Lora::kMerged && absl::StrContains(unknown.front(), "lora_")
                           ? " Under spec.lora.mode: Merged, the engine must be the plain model."
                           : " Register it on the trainer, or add it to spec.transfer.exclude.");
  }
  if (!lacking.empty()) {
    return LayoutError("has no place for the trainer's ", Listed(lacking),
                       ". Register it on the engine, or add it to spec.transfer.exclude.",
                       lacks_adapter
                           ? " An engine with no place for an adapter needs spec.lora.mode: Merged, "
                             "or Adapter and load=, or the Driver's adapter=."
                           : "");
  }
  Surveyor surveyor;
  for (const auto& [first, boxes] : census.held) {
    const Survey survey = surveyor.Run(first->shape, boxes);
    if (survey.tangled) return LayoutError("has shards of ", first->name, " that", kTangled);
    if (survey.gap) {
      return LayoutError("has no place for ", first->name, ToString(*survey.gap), ", of shape ",
                         ToString(first->shape),
                         ". Check the offsets of its shards, and that all its ranks share one replica name.");
    }
  }
  return absl::OkStatus();
}

}  // namespace weightsync::plan
