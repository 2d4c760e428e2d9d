#include "agent/plan/match.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "agent/plan/cover.h"
#include "agent/plan/loader_plan.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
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

// What a replica's shards are, against the trainer's tensors.
class Census {
 public:
  // The boxes that the replica holds under one of the trainer's names.
  struct Held {
    const Shard* first;
    std::vector<const Box*> boxes;
  };

  explicit Census(const TrainerPlan& trainer) : trainer_(trainer), reached_(trainer.tensors.size()) {}

  absl::Status Add(const Layout& layout) {
    std::vector<const Shard*> written(layout.shards.size());  // By view.
    std::vector<const Shard*> others;
    absl::Status aliasing;
    for (const Shard& shard : layout.shards) {
      const auto found = trainer_.index.find(shard.name);
      if (IsLoaders(trainer_, shard)) {
        if (shard.Is(pb::Shard::WANTED) && found == trainer_.index.end()) others_[shard.name].untied = true;
        if (shard.Is(pb::Shard::WANTED) && shard.Is(pb::Shard::DUMMY)) dummies_.insert(shard.name);
        continue;
      }
      if (found == trainer_.index.end()) {
        others.push_back(&shard);
        continue;
      }
      RETURN_IF_ERROR(CheckShard(trainer_.tensors[found->second], shard));
      reached_[found->second] = true;
      const auto [place, added] = places_.try_emplace(&found->first, held_.size());
      if (added) held_.push_back({&shard});
      if (shard.box.elements() > 0) held_[place->second].boxes.push_back(&shard.box);

      const Shard*& first = written[shard.view];
      if (first == nullptr) first = &shard;
      if (aliasing.ok() && first->box != shard.box) {
        aliasing = LayoutError("holds ", first->name, ToString(first->box), " and ", shard.name,
                               ToString(shard.box), " in the same memory.");
      }
    }
    for (const Shard* shard : others) {
      if (shard->Is(pb::Shard::DUMMY) && shard->box.elements() > 0) dummies_.insert(shard->name);
      Ties& ties = others_[shard->name];
      if (shard->box.elements() > 0) (written[shard->view] != nullptr ? ties.tied : ties.untied) = true;
    }
    return aliasing;
  }

  bool reached(size_t tensor) const { return reached_[tensor]; }
  bool is_dummy(absl::string_view name) const { return dummies_.contains(name); }
  const std::vector<Held>& held() const { return held_; }

  // The replica's names that nothing would be written to, sorted. A name that is tied to one of the trainer's
  // is written through that one, as the head is when a checkpoint leaves it out.
  std::vector<std::string> Unknown() const {
    std::vector<std::string> unknown;
    for (const auto& [view, ties] : others_) {
      if (ties.tied && !ties.untied) continue;
      if (std::string name(view); is_dummy(view) || !trainer_.Excludes(name))
        unknown.push_back(std::move(name));
    }
    std::ranges::sort(unknown);
    return unknown;
  }

 private:
  // Whether some shard of a name is tied, and whether some is not.
  struct Ties {
    bool tied = false;
    bool untied = false;
  };

  const TrainerPlan& trainer_;
  std::vector<bool> reached_;
  std::vector<Held> held_;
  absl::flat_hash_map<const std::string*, size_t> places_;  // In `held_`, by key of the trainer's index.
  absl::flat_hash_map<absl::string_view, Ties> others_;
  absl::flat_hash_set<absl::string_view> dummies_;  // Among `others_`.
};

absl::Status CheckWhole(const Census& census) {
  Surveyor surveyor;
  for (const auto& [first, boxes] : census.held()) {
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

}  // namespace

absl::Status CheckMatch(const TrainerPlan& trainer, const Layouts& replica, bool only_adapter) {
  Census census(trainer);
  for (const auto& layout : replica) RETURN_IF_ERROR(census.Add(*layout));

  std::vector<std::string> lacking;
  bool lacks_adapter = false;
  for (size_t i = 0; i < trainer.tensors.size(); ++i) {
    if (census.reached(i) || only_adapter) continue;
    lacking.push_back(trainer.tensors[i].name);
    lacks_adapter |= (trainer.tensors[i].traits & pb::Shard::ADAPTER) != 0;
  }
  if (const std::vector<std::string> unknown = census.Unknown(); !unknown.empty()) {
    if (census.is_dummy(unknown.front())) {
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
  return CheckWhole(census);
}

}  // namespace weightsync
