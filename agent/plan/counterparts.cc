#include "agent/plan/counterparts.h"

#include <algorithm>
#include <map>

#include "absl/container/inlined_vector.h"
#include "agent/plan/loader_plan.h"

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

Counterparts::Counterparts(const TrainerPlan& trainer, const Layouts& replica)
    : trainer_(&trainer), exclusion_(trainer.exclude, replica) {
  if (!FitAsTheyAre(replica)) Choose(replica);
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
        const auto found = meanings.find(name);
        if (found == meanings.end()) return;
        for (const auto& [spellings, shape] : found->second) {
          if (shape == nullptr || *shape == shard.shape) tally[{spellings, own}] += elements;
        }
      });
    }
  }
  const auto [trainers, own] = BestPair(tally);
  spelling_ = own;
  if (trainers != kOwnSpelling) Adopt(trainers);
}

void Counterparts::Adopt(Spellings spelling) {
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
  if (name == nullptr || exclusion_.Of(shard) == Excluded::kPartly) return std::nullopt;
  const auto found = index().find(*name);
  return found == index().end() ? std::nullopt : std::optional(found->second);
}

std::optional<size_t> Counterparts::SourceOf(const Shard& shard) const {
  const bool declines =
      shard.Is(pb::Shard::IGNORED) || shard.relations().within || exclusion_.Of(shard) != Excluded::kNo;
  return declines ? std::nullopt : Find(shard);
}

bool Counterparts::Excludes(const Shard& shard) const {
  if (exclusion_.Of(shard) == Excluded::kWholly) return true;
  const std::string* name = NameOf(shard);
  return name != nullptr && (index_ ? excluded_.contains(*name) : trainer_->Excludes(*name));
}

bool Counterparts::ExcludesPartOf(const Shard& shard) const {
  const std::string* name = NameOf(shard);
  return exclusion_.Of(shard) == Excluded::kPartly ||
         (name != nullptr && trainer_->partly_excluded.contains(*name));
}

}  // namespace weightsync::plan
