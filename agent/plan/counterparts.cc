#include "agent/plan/counterparts.h"

#include <algorithm>
#include <map>

#include "absl/container/inlined_vector.h"
#include "agent/plan/loader_plan.h"
#include "agent/plan/quantized_names.h"
#include "common/status.h"

namespace weightsync::plan {
namespace {

struct Meaning {
  Spellings spellings;
  const Dims* shape;  // Null if it is excluded.
};
using Meanings = absl::flat_hash_map<absl::string_view, absl::InlinedVector<Meaning, 1>>;

Meanings MeaningsOf(const TrainerPlan& trainer) {
  Meanings meanings;
  for (const auto& [name, spellings, tensor] : trainer.names)
    meanings[name].push_back({spellings, tensor ? &trainer.tensors[*tensor].shape : nullptr});
  if (!trainer.names.empty()) return meanings;
  for (const auto& [name, tensor] : trainer.index)
    meanings[name].push_back({kOwnSpelling, &trainer.tensors[tensor].shape});
  return meanings;
}

// Whether a tensor of that shape has the shard's, as it is or as codes.
bool Fits(const Dims& shape, const Format* format, const Shard& shard) {
  if (format == nullptr) return shape == shard.shape;
  return format->Misfit(shape).empty() && format->ShapeOf(format->codes(), shape) == shard.shape;
}

// Elements that have a counterpart, by the trainer's spellings and the replica's under which they do.
using Tally = std::map<std::pair<Spellings, Spellings>, uint64_t>;

std::pair<Spellings, Spellings> BestPair(const Tally& tally) {
  std::pair best(kOwnSpelling, kOwnSpelling);
  uint64_t most = 0;
  for (Spellings trainer = 1; trainer != 0; trainer <<= 1) {
    for (Spellings replica = 1; replica != 0; replica <<= 1) {
      uint64_t sum = 0;
      for (const auto& [under, elements] : tally)
        sum += (under.first & trainer) != 0 && (under.second & replica) != 0 ? elements : 0;
      if (sum > most) best = {trainer, replica};
      most = std::max(most, sum);
    }
  }
  return best;
}

}  // namespace

absl::StatusOr<Counterparts> Counterparts::Create(const TrainerPlan& trainer, const Layouts& replica) {
  Counterparts all(trainer, replica);
  if (!all.FitAsTheyAre(replica)) all.Choose(replica);
  ASSIGN_OR_RETURN(const WeightFormats weights, FindQuantized(replica, all.spelling_, trainer, all.index()));
  for (const auto& [name, format] : weights) RETURN_IF_ERROR(all.Quantize(name, format));
  return all;
}

const CanonicalTensor& Counterparts::tensor(size_t number) const {
  const size_t own = trainer_->tensors.size();
  return number < own ? trainer_->tensors[number] : *outputs_[number - own].first;
}

uint32_t Counterparts::OriginOf(size_t number) const {
  const size_t own = trainer_->tensors.size();
  return number < own ? number : outputs_[number - own].second;
}

absl::Status Counterparts::CheckPassesThrough(const std::string& name, const Format& format) const {
  if (!index().contains(name + format.codes().suffix())) return absl::OkStatus();
  const std::string& wanted = format.message().name();
  if (!trainer_->formats.empty() && !trainer_->formats.contains(wanted)) {
    return LayoutError("wants ", name, " in ", wanted, ", and the trainer holds it in ",
                       *trainer_->formats.begin(), ". Codes are not converted, so publish the floats.");
  }
  for (const pb::Format::Output& output : format.message().outputs()) {
    const std::string scales = name + output.suffix();
    if (!HoldsShape(output) && (TrainerExcludes(scales) || trainer_->Excludes(scales))) {
      return LayoutError("needs ", scales, " with the codes of ", name,
                         ", and spec.transfer.exclude covers it alone. Exclude both or neither.");
    }
  }
  return absl::OkStatus();
}

// Scales are excluded with their weight, and never apart from it.
absl::Status Counterparts::Quantize(const std::string& name, const std::shared_ptr<const Format>& format) {
  const auto found = index().find(name);
  const bool own = found != index().end() && found->second < trainer_->tensors.size();
  const CanonicalTensor* floats = own ? &tensor(found->second) : nullptr;
  const bool excluded = trainer_->Excludes(name) || TrainerExcludes(name) ||
                        trainer_->Excludes(name + format->codes().suffix());
  const bool made = floats != nullptr && IsPlainFloat(floats->dtype);
  for (const pb::Format::Output& output : format->message().outputs()) {
    std::optional<Excluded>& verdict = quantized_names_[name + output.suffix()];
    if (excluded || made) verdict = excluded ? Excluded::kWholly : Excluded::kNo;
  }
  if (!made) return excluded ? absl::OkStatus() : CheckPassesThrough(name, *format);
  const uint32_t origin = found->second;
  ASSIGN_OR_RETURN(QuantizedWeight weight, QuantizedWeight::Plan(format, name, *floats));
  TrainerPlan::Index& names = index_ ? *index_ : index_.emplace(trainer_->index);
  names.erase(name);
  for (const CanonicalTensor& output : weight.outputs) {
    if (!names.try_emplace(output.name, tensors()).second) {
      return LayoutError(
          "needs ", output.name, " as it is made from ", name,
          ", and the trainer holds a tensor of that name too. If its own is not needed, add it "
          "to spec.transfer.exclude.");
    }
    outputs_.emplace_back(&output, origin);
  }
  quantized_.push_back(std::move(weight));
  return absl::OkStatus();
}

Excluded Counterparts::ExclusionOf(const Shard& shard) const {
  const std::string* name = quantized_names_.empty() ? nullptr : NameOf(shard);
  const auto found = name != nullptr ? quantized_names_.find(*name) : quantized_names_.end();
  const Excluded own = exclusion_.Of(shard);
  return found != quantized_names_.end() ? found->second.value_or(own) : own;
}

bool Counterparts::TrainerExcludes(const std::string& name) const {
  return respelt_ ? excluded_.contains(name) : trainer_->Excludes(name);
}

// What a loader fills need not have any name of the trainer's, and says nothing of those that the loader
// takes.
bool Counterparts::Votes(const Shard& shard) const {
  if (IsLoaders(*trainer_, shard) && !shard.Is(pb::Shard::WANTED)) return false;
  return !shard.Is(pb::Shard::IGNORED) && !shard.relations().within && exclusion_.Of(shard) == Excluded::kNo;
}

bool Counterparts::FitAsTheyAre(const Layouts& replica) const {
  const auto fits = [&](const Shard& shard) {
    const std::optional<size_t> tensor = Find(shard);
    return tensor ? trainer_->tensors[*tensor].shape == shard.shape : shard.alternate() || !Votes(shard);
  };
  return std::ranges::all_of(replica,
                             [&](const auto& layout) { return std::ranges::all_of(layout->shards, fits); });
}

void Counterparts::Choose(const Layouts& replica) {
  const Meanings meanings = MeaningsOf(*trainer_);
  Tally tally;
  for (const auto& layout : replica) {
    for (const Shard& shard : layout->shards) {
      if (!Votes(shard)) continue;
      const int64_t elements = shard.Is(pb::Shard::WANTED) ? Product(shard.shape) : shard.box.elements();
      shard.ForEachName([&](const std::string& name, Spellings own) {
        const auto vote = [&](const std::string& for_name, const Format* format) {
          const auto found = meanings.find(for_name);
          if (found == meanings.end()) return;
          for (const auto& [spellings, shape] : found->second) {
            if (shape == nullptr || Fits(*shape, format, shard)) tally[{spellings, own}] += elements;
          }
        };
        vote(name, nullptr);
        for (const auto& format : layout->formats) {
          if (const auto weight = format->WeightOf(name, shard.dtype.name)) vote(*weight, format.get());
        }
      });
    }
  }
  const auto [trainers, own] = BestPair(tally);
  spelling_ = own;
  if (trainers != kOwnSpelling) Adopt(trainers);
}

void Counterparts::Adopt(Spellings spelling) {
  respelt_ = true;
  TrainerPlan::Index& index = index_.emplace();
  for (const auto& [name, spellings, tensor] : trainer_->names) {
    if ((spellings & spelling) == 0) continue;
    if (tensor) {
      index[name] = *tensor;
    } else {
      excluded_.insert(name);
    }
  }
}

// A loader's input has the trainer's spelling already, and no aliases.
const std::string* Counterparts::NameOf(const Shard& shard) const { return shard.NameIn(spelling_); }

std::optional<size_t> Counterparts::Find(const Shard& shard) const {
  const std::string* name = NameOf(shard);
  if (name == nullptr || ExclusionOf(shard) == Excluded::kPartly) return std::nullopt;
  const auto found = index().find(*name);
  return found == index().end() ? std::nullopt : std::optional(found->second);
}

std::optional<size_t> Counterparts::SourceOf(const Shard& shard) const {
  const bool declines =
      shard.Is(pb::Shard::IGNORED) || shard.relations().within || ExclusionOf(shard) != Excluded::kNo;
  return declines ? std::nullopt : Find(shard);
}

bool Counterparts::Excludes(const Shard& shard) const {
  if (ExclusionOf(shard) == Excluded::kWholly) return true;
  const std::string* name = NameOf(shard);
  return name != nullptr && TrainerExcludes(*name);
}

bool Counterparts::ExcludesPartOf(const Shard& shard) const {
  const std::string* name = NameOf(shard);
  return ExclusionOf(shard) == Excluded::kPartly ||
         (name != nullptr && trainer_->partly_excluded.contains(*name));
}

}  // namespace weightsync::plan
