#include "agent/plan/quantized_names.h"

#include <algorithm>

#include "common/status.h"

namespace weightsync::plan {
namespace {

class Finder {
 public:
  explicit Finder(const Layout& layout) : formats_(layout.formats), targets_(formats_.size()) {}

  absl::Status AddHeld(const std::string& name, const Dtype& dtype) {
    if (!held_.insert(name).second) return absl::OkStatus();
    std::vector<std::pair<size_t, std::string>> candidates;
    for (size_t i = 0; i < formats_.size(); ++i) {
      if (auto weight = formats_[i]->WeightOf(name, dtype.name))
        candidates.emplace_back(i, *std::move(weight));
    }
    const bool alike = std::ranges::all_of(candidates, [&](const auto& each) {
      return formats_[each.first]->key() == formats_[candidates.front().first]->key();
    });
    for (const auto& [format, weight] : candidates) {
      ASSIGN_OR_RETURN(const bool meant, alike ? true : IsTarget(format, weight));
      if (meant) weights_.try_emplace(weight, formats_[format]);
    }
    return absl::OkStatus();
  }

  absl::Status AddUnlisted(const std::string& name, const CanonicalTensor& tensor) {
    if (!IsPlainFloat(tensor.dtype)) return AddHeld(name, tensor.dtype);  // It may pass through as codes.
    if (held_.contains(name) || tensor.shape.size() < 2 || (tensor.traits & pb::Shard::BUFFER) != 0)
      return absl::OkStatus();
    for (size_t format = 0; format < formats_.size(); ++format) {
      ASSIGN_OR_RETURN(const bool meant, IsTarget(format, name));
      if (meant) weights_.try_emplace(name, formats_[format]);
    }
    return absl::OkStatus();
  }

  WeightFormats Take() { return std::move(weights_); }

 private:
  absl::StatusOr<bool> IsTarget(size_t format, const std::string& weight) {
    std::optional<Targets>& targets = targets_[format];
    if (!targets) {
      ASSIGN_OR_RETURN(targets, Targets::Compile(*formats_[format]));
    }
    return targets.has_value() && targets->Contains(weight);
  }

  const std::vector<std::shared_ptr<const Format>>& formats_;
  std::vector<std::optional<Targets>> targets_;
  absl::flat_hash_set<absl::string_view> held_;
  WeightFormats weights_;
};

}  // namespace

absl::StatusOr<WeightFormats> FindQuantized(const Layouts& replica, Spellings spelling,
                                            const TrainerPlan& trainer, const TrainerPlan::Index& index) {
  const Layout& first = *replica.front();
  for (const auto& layout : replica) {
    if (!std::ranges::equal(layout->formats, first.formats, {}, &Format::key, &Format::key))
      return LayoutError("has another quantization= on some of its ranks than on others.");
  }
  if (first.formats.empty()) return WeightFormats();
  Finder finder(first);
  bool listed = !first.loader || trainer.lora == Spec::Lora::kAdapter;
  for (const auto& layout : replica) {
    for (const Shard& shard : layout->shards) {
      listed |= shard.Is(pb::Shard::WANTED);
      const std::string* name = shard.NameIn(spelling);
      if (name != nullptr) RETURN_IF_ERROR(finder.AddHeld(*name, shard.dtype));
    }
  }
  if (listed) return finder.Take();
  for (const auto& [name, tensor] : index) RETURN_IF_ERROR(finder.AddUnlisted(name, trainer.tensors[tensor]));
  return finder.Take();
}

}  // namespace weightsync::plan
