#include "agent/plan/match.h"

#include <map>
#include <set>

#include "absl/strings/match.h"
#include "agent/plan/cover.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

bool IsPlainFloat(const Dtype& dtype) {
  static const Dtype kFloats[] = {{"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"float64", 8}};
  return std::ranges::find(kFloats, dtype) != std::end(kFloats);
}

absl::Status CheckShard(const CanonicalTensor& tensor, const Shard& shard) {
  if (shard.shape != tensor.shape) {
    return LayoutError(
        "gives ", shard.name, " the shape ", ToString(shard.shape), ", and the trainer gives it ",
        ToString(tensor.shape),
        ". A rank that holds part of a tensor must register it as a Shard, with its offset and the "
        "whole tensor's shape.");
  }
  if (shard.dtype == tensor.dtype || (IsPlainFloat(shard.dtype) && IsPlainFloat(tensor.dtype))) {
    return absl::OkStatus();
  }
  return LayoutError(
      "holds ", shard.name, " in ", shard.dtype.name, ", and the trainer holds it in ", tensor.dtype.name,
      ". Only 16-, 32- and 64-bit floats are cast",
      absl::StartsWith(shard.dtype.name, "float8")
          ? "; a cast to an 8-bit float would lose its scales, so that takes the engine's own loader."
          : ".");
}

absl::Status CheckAliases(const TrainerPlan& trainer, const Layout& layout) {
  absl::flat_hash_map<uint32_t, const Shard*> views;
  for (const Shard& shard : layout.shards) {
    if (!trainer.index.contains(shard.name)) continue;
    const Shard& first = *views.try_emplace(shard.view, &shard).first->second;
    if (first.box != shard.box) {
      return LayoutError("holds ", first.name, ToString(first.box), " and ", shard.name, ToString(shard.box),
                         " in the same memory.");
    }
  }
  return absl::OkStatus();
}

// The replica's names that nothing would be written to. A name that is tied to one of the trainer's is
// written through that one, as the head is when a checkpoint leaves it out.
std::set<std::string> Unknown(const TrainerPlan& trainer, const Layouts& replica) {
  std::map<std::string, std::pair<bool, bool>> names;  // Whether some shard is tied, and some is not.
  for (const auto& layout : replica) {
    std::vector<bool> written(layout->shards.size());
    for (const Shard& shard : layout->shards) {
      if (trainer.index.contains(shard.name)) written[shard.view] = true;
    }
    for (const Shard& shard : layout->shards) {
      if (trainer.index.contains(shard.name) || trainer.Excludes(shard.name)) continue;
      auto& [tied, untied] = names[shard.name];
      if (shard.box.elements() > 0) (written[shard.view] ? tied : untied) = true;
    }
  }
  std::set<std::string> unknown;
  for (const auto& [name, ties] : names) {
    if (!ties.first || ties.second) unknown.insert(name);
  }
  return unknown;
}

}  // namespace

absl::Status CheckMatch(const TrainerPlan& trainer, const Layouts& replica, bool only_adapter) {
  std::map<std::string, std::vector<Box>> held;
  std::vector<bool> reached(trainer.tensors.size());
  for (const auto& layout : replica) {
    for (const Shard& shard : layout->shards) {
      const auto found = trainer.index.find(shard.name);
      if (found == trainer.index.end()) continue;
      RETURN_IF_ERROR(CheckShard(trainer.tensors[found->second], shard));
      reached[found->second] = true;
      std::vector<Box>& boxes = held[shard.name];
      if (shard.box.elements() > 0) boxes.push_back(shard.box);
    }
    RETURN_IF_ERROR(CheckAliases(trainer, *layout));
  }

  std::vector<std::string> lacking;
  bool lacks_adapter = false;
  for (size_t i = 0; i < reached.size(); ++i) {
    if (reached[i] || only_adapter) continue;
    lacking.push_back(trainer.tensors[i].name);
    lacks_adapter |= (trainer.tensors[i].traits & pb::Shard::ADAPTER) != 0;
  }
  if (const std::set<std::string> unknown = Unknown(trainer, replica); !unknown.empty()) {
    return LayoutError("needs ", Listed({unknown.begin(), unknown.end()}), ", which no trainer rank holds.",
                       Suggestion(*unknown.begin(), lacking),
                       trainer.lora == Spec::Lora::kMerged && absl::StrContains(*unknown.begin(), "lora_")
                           ? " Under spec.lora.mode: Merged, the engine must be the plain model."
                           : " Register it on the trainer, or add it to spec.transfer.exclude.");
  }
  if (!lacking.empty()) {
    return LayoutError("has no place for the trainer's ", Listed(lacking),
                       ". Register it on the engine, or add it to spec.transfer.exclude.",
                       lacks_adapter
                           ? " An engine with no place for an adapter needs spec.lora.mode: Merged, "
                             "or Adapter and load=."
                           : "");
  }
  for (const auto& [name, boxes] : held) {
    const Dims& shape = trainer.tensors[trainer.index.at(name)].shape;
    if (const std::optional<Box> gap = FindGap(Box::Whole(shape), boxes)) {
      return LayoutError("has no place for ", name, ToString(*gap), ", of shape ", ToString(shape),
                         ". Check the offsets of its shards, and that all its ranks share one replica name.");
    }
  }
  return absl::OkStatus();
}

}  // namespace weightsync
