#include "agent/plan/quantized_names.h"

#include <algorithm>

#include "agent/plan/piece.h"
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

  absl::Status AddUnlisted(const TrainerPlan& trainer, const TrainerPlan::Index& index) {
    for (const auto& [name, tensor] : index) RETURN_IF_ERROR(AddUnlisted(name, trainer.tensors[tensor]));
    return absl::OkStatus();
  }

  const WeightFormats& weights() const { return weights_; }

 private:
  absl::Status AddUnlisted(const std::string& name, const CanonicalTensor& tensor) {
    if (!IsPlainFloat(tensor.dtype)) return AddHeld(name, tensor.dtype);  // It may pass through as codes.
    // Three axes are those of fused experts, or of a convolution if it is a module's weight.
    const bool linear = tensor.shape.size() == 2 || (tensor.shape.size() == 3 && !name.ends_with(".weight"));
    if (!linear || held_.contains(name) || (tensor.traits & pb::Shard::BUFFER) != 0) return absl::OkStatus();
    for (size_t format = 0; format < formats_.size(); ++format) {
      ASSIGN_OR_RETURN(const bool meant, IsTarget(format, name));
      if (meant) weights_.try_emplace(name, formats_[format]);
    }
    return absl::OkStatus();
  }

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

// Ranks may differ in formats that they hold no weight in, as each has fitted them to its own tensors.
absl::StatusOr<WeightFormats> FindQuantized(const Layouts& replica, Spellings spelling,
                                            const TrainerPlan& trainer, const TrainerPlan::Index& index) {
  const auto wants = [](const auto& layout) {
    return std::ranges::any_of(layout->shards,
                               [](const Shard& shard) { return shard.Is(pb::Shard::WANTED); });
  };
  const auto declares = [](const auto& layout) { return !layout->formats.empty(); };
  if (std::ranges::none_of(replica, declares)) return WeightFormats();
  const absl::Status differ = LayoutError("has another quantization= on some of its ranks than on others.");
  if (!std::ranges::all_of(replica, declares)) return differ;
  const bool unlisted =
      replica.front()->loader && trainer.lora != Spec::Lora::kAdapter && std::ranges::none_of(replica, wants);

  // Ranks with the same formats share a finder, which looks at each name once.
  std::map<uint64_t, Finder> finders;
  for (const auto& layout : replica) {
    uint64_t key = 0;
    for (const auto& format : layout->formats) key = Fold(key, format->key());
    Finder& finder = finders.try_emplace(key, *layout).first->second;
    for (const Shard& shard : layout->shards) {
      const std::string* name = shard.NameIn(spelling);
      if (name != nullptr) RETURN_IF_ERROR(finder.AddHeld(*name, shard.dtype));
    }
  }
  if (unlisted && finders.size() > 1) return differ;
  WeightFormats all;
  for (auto& [key, finder] : finders) {
    if (unlisted) RETURN_IF_ERROR(finder.AddUnlisted(trainer, index));
    for (const auto& [name, format] : finder.weights()) {
      if (all.try_emplace(name, format).first->second->key() != format->key()) return differ;
    }
  }
  if (unlisted && all.empty())
    return LayoutError(
        "has a quantization= that selects none of the trainer's weights. Name the modules in its targets.");
  return all;
}

}  // namespace weightsync::plan
