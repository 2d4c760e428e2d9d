#include "absl/strings/match.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "agent/plan/cover.h"
#include "agent/plan/loader_plan.h"
#include "agent/plan/replica_plan.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync::plan {
namespace {

const char* CastAdvice(const CanonicalTensor& tensor) {
  if ((tensor.traits & pb::Shard::DEQUANTIZED) != 0)
    return ". lora.mode Merged sends a quantised base as floats. Load the engine unquantised, or use "
           "Adapter.";
  return IsPlainFloat(tensor.dtype)
             ? ". For a quantised engine, pass its quantization=, or its own loader as load=."
             : ".";
}

absl::Status CheckShard(const CanonicalTensor& tensor, const Shard& shard) {
  // Before the shape, which quantising often changes too.
  if (shard.dtype != tensor.dtype && !(IsPlainFloat(shard.dtype) && IsPlainFloat(tensor.dtype))) {
    return LayoutError("holds ", shard.name, " in ", shard.dtype.name, ", and the trainer holds it in ",
                       tensor.dtype.name, ". Only 16-, 32- and 64-bit floats are cast",
                       absl::StartsWith(shard.dtype.name, "float8")
                           ? "; a cast to an 8-bit float would lose its scales"
                           : "",
                       CastAdvice(tensor));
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

absl::Status PartlyExcluded(const std::string& name) {
  return LayoutError("needs ", name,
                     ", of which spec.transfer.exclude covers only a part. One side has it "
                     "fused, so exclude all of it or none.");
}

bool IsOptional(const Shard& shard) {
  return shard.Is(pb::Shard::OPTIONAL) || shard.Is(pb::Shard::IGNORED) || shard.relations().within;
}

// Sorts a replica's shards by whether the trainer has a tensor of their name.
struct Census {
  // The boxes that the replica holds under one of the trainer's names.
  struct Held {
    const Shard* first;
    std::vector<const Box*> boxes;
  };

  // Of a name that has no source: whether some shard is tied, and whether some is not.
  struct Ties {
    bool tied = false;
    bool untied = false;
    bool excluded = false;
    bool partly_excluded = false;
  };

  absl::Status Add(const Layout& layout) {
    std::vector<const Shard*> written(layout.shards.size());  // By view.
    std::vector<const Shard*> unmatched;
    absl::Status aliasing;
    for (const Shard& shard : layout.shards) {
      const std::string* name = counterparts.NameOf(shard);
      if (name == nullptr) continue;
      const std::optional<size_t> source = counterparts.SourceOf(shard);
      if (const std::optional<size_t> declined = source ? std::nullopt : counterparts.Find(shard)) {
        RETURN_IF_ERROR(CheckView(shard, layout, counterparts.tensor(*declined)));
        reached[*declined] = true;
      }
      if (!source && IsOptional(shard)) continue;
      if (IsLoaders(trainer, shard)) {
        if (shard.Is(pb::Shard::WANTED) && !source) Note(shard).untied = true;
        if (shard.Is(pb::Shard::WANTED) && shard.Is(pb::Shard::DUMMY)) dummies.insert(shard.name);
        continue;
      }
      if (!source) {
        unmatched.push_back(&shard);
        continue;
      }
      RETURN_IF_ERROR(CheckShard(counterparts.tensor(*source), shard));
      reached[*source] = true;
      const auto [place, added] = places.try_emplace(*name, held.size());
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
      Ties& ties = Note(*shard);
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
      if (dummies.contains(view) || !ties.excluded) unknown.emplace_back(view);
    }
    std::ranges::sort(unknown);
    return unknown;
  }

  // A view is right once the tensor around it is, provided that the trainer's is the same view.
  absl::Status CheckView(const Shard& shard, const Layout& layout, const CanonicalTensor& tensor) const {
    const std::optional<Enclosure>& within = shard.relations().within;
    if (!within || counterparts.Excludes(shard)) return absl::OkStatus();
    const Shard& outer = layout.shards[within->shard];
    if (tensor.placement == within->placement && !counterparts.Excludes(outer)) return absl::OkStatus();
    std::string remedy =
        absl::StrCat("if it only has to follow ", outer.name, ", add it to spec.transfer.exclude");
    if (!counterparts.SourceOf(outer) && !IsLoaders(trainer, outer)) {
      remedy = absl::StrCat("as ", outer.name, " is not synced, leave that out of the target");
    } else if (trainer.lora == Spec::Lora::kMerged && (tensor.traits & pb::Shard::ADAPTED) != 0) {
      remedy = "as the trainer merges an adapter into it alone, use spec.lora.mode: Adapter";
    }
    return LayoutError("holds ", shard.name, " inside the memory of ", outer.name,
                       ", so it cannot be written apart from that. Give it memory of its own or, ", remedy,
                       ".");
  }

  Ties& Note(const Shard& shard) {
    const auto [entry, added] = others.try_emplace(shard.name);
    if (added)
      entry->second = {.excluded = counterparts.Excludes(shard),
                       .partly_excluded = counterparts.ExcludesPartOf(shard)};
    return entry->second;
  }

  const Counterparts& counterparts;
  const TrainerPlan& trainer = counterparts.trainer();
  std::vector<bool> reached = std::vector<bool>(counterparts.tensors());  // By tensor.
  std::vector<Held> held;
  absl::flat_hash_map<absl::string_view, size_t> places;  // In `held`.
  absl::flat_hash_map<absl::string_view, Ties> others;
  absl::flat_hash_set<absl::string_view> dummies;  // Among `others`.
};

// The fewest globs such as `model.visual.*` that cover `unknown` and nothing that is synced.
std::vector<std::string> GlobsFor(const std::vector<std::string>& unknown,
                                  const std::vector<Census::Held>& held) {
  absl::flat_hash_set<absl::string_view> taken;
  for (const Census::Held& each : held) {
    const absl::string_view name = each.first->name;
    for (size_t dot = name.find('.'); dot != name.npos; dot = name.find('.', dot + 1))
      taken.insert(name.substr(0, dot));
  }
  std::vector<std::string> globs;
  for (const absl::string_view name : unknown) {
    size_t dot = name.find('.');
    while (dot != name.npos && taken.contains(name.substr(0, dot))) dot = name.find('.', dot + 1);
    std::string glob = dot == name.npos ? std::string(name) : absl::StrCat(name.substr(0, dot), ".*");
    if (globs.empty() || globs.back() != glob) globs.push_back(std::move(glob));
  }
  return globs;
}

// A whole tower that the trainer lacks, as a text-only one does, is best excluded. To exclude what the two
// sides only name differently would leave it unsynced.
std::string Advice(const std::vector<std::string>& unknown, const std::vector<std::string>& lacking,
                   const std::vector<Census::Held>& held) {
  constexpr size_t kMostGlobs = 5;
  if (!lacking.empty()) {
    return absl::StrCat(
        " It also has no place for the trainer's ", Listed(lacking),
        ". If those are the same weights, name them alike, or pass one side's transformers "
        "model, which knows its other names. Add to spec.transfer.exclude only what is not to be synced.");
  }
  const std::vector<std::string> globs = GlobsFor(unknown, held);
  if (held.empty() || globs.size() > kMostGlobs || globs.size() == unknown.size())
    return " Register it on the trainer, or add it to spec.transfer.exclude.";
  return absl::StrCat(" Register them on the trainer or, if the engine is to keep its own, add ",
                      absl::StrJoin(globs, ", "), " to spec.transfer.exclude.");
}

}  // namespace

absl::Status CheckMatch(const Counterparts& counterparts, const Layouts& replica, bool only_adapter) {
  const TrainerPlan& trainer = counterparts.trainer();
  Census census{counterparts};
  for (const auto& layout : replica) RETURN_IF_ERROR(census.Add(*layout));

  std::vector<bool> required(counterparts.tensors());
  for (const auto& [name, tensor] : counterparts.index())
    required[tensor] = !counterparts.tensor(tensor).optional;
  std::vector<std::string> lacking;
  bool lacks_adapter = false;
  for (size_t i = 0; i < counterparts.tensors(); ++i) {
    if (census.reached[i] || !required[i] || only_adapter) continue;
    lacking.push_back(counterparts.tensor(i).name);
    lacks_adapter |= (counterparts.tensor(i).traits & pb::Shard::ADAPTER) != 0;
  }
  if (const std::vector<std::string> unknown = census.Unknown(); !unknown.empty()) {
    const auto is_partly_excluded = [&](const std::string& name) {
      return census.others.at(name).partly_excluded;
    };
    if (const auto fused = std::ranges::find_if(unknown, is_partly_excluded); fused != unknown.end())
      return PartlyExcluded(*fused);
    if (census.dummies.contains(unknown.front())) {
      return LayoutError("started on dummy weights, and ", Listed(unknown), " would stay random: ",
                         census.others.at(unknown.front()).excluded
                             ? "take it out of spec.transfer.exclude"
                             : "no trainer rank holds it. Register it on the trainer",
                         ", or start the engine from its checkpoint.", Suggestion(unknown.front(), lacking));
    }
    return LayoutError("needs ", Listed(unknown), ", which no trainer rank holds.",
                       Suggestion(unknown.front(), lacking),
                       trainer.lora == Spec::Lora::kMerged && absl::StrContains(unknown.front(), "lora_")
                           ? " Under spec.lora.mode: Merged, the engine must be the plain model."
                           : Advice(unknown, lacking, census.held));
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
