#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "agent/plan/exclusion.h"
#include "agent/plan/quantized.h"
#include "agent/plan/trainer_plan.h"

namespace weightsync::plan {

// Which of the trainer's tensors each of a replica's shards stands for.
//
// Either side may know several spellings of the model. One of each is chosen for the whole replica, never
// name by name, because a name can mean different tensors in different spellings: the pair under which most
// of the replica's elements have a counterpart and, of equals, the one with the lowest numbers.
//
// A weight that the replica takes quantised gives way to its outputs, which are numbered after the trainer's
// own tensors.
class Counterparts {
 public:
  // `trainer` must outlive the result. Fails with a LayoutError that goes on from the replica's name.
  static absl::StatusOr<Counterparts> Create(const TrainerPlan& trainer, const Layouts& replica);

  // A copy would point to the original's outputs.
  Counterparts(Counterparts&&) = default;
  Counterparts& operator=(Counterparts&&) = default;

  const TrainerPlan& trainer() const { return *trainer_; }
  size_t tensors() const { return trainer_->tensors.size() + outputs_.size(); }
  const CanonicalTensor& tensor(size_t number) const;
  // The number of the trainer's own tensor that it is, or is made from.
  uint32_t OriginOf(size_t number) const;
  const std::vector<QuantizedWeight>& quantized() const { return quantized_; }
  // Whether it names codes or scales, even ones that the trainer holds itself. No loader's dtype applies to
  // those.
  bool IsQuantized(const std::string& name) const { return quantized_names_.contains(name); }
  // The trainer's names, in the spelling that was chosen.
  const TrainerPlan::Index& index() const { return index_ ? *index_ : trainer_->index; }

  // The same for a shard. Null if it belongs only to other spellings.
  const std::string* NameOf(const Shard& shard) const;
  // The tensor of that name.
  std::optional<size_t> Find(const Shard& shard) const;
  // The same, unless the shard is to take nothing from it.
  std::optional<size_t> SourceOf(const Shard& shard) const;
  // By its own name, or by the trainer's own for it.
  bool Excludes(const Shard& shard) const;
  // It is fused, and only some of what it is fused from is excluded.
  bool ExcludesPartOf(const Shard& shard) const;

 private:
  Counterparts(const TrainerPlan& trainer, const Layouts& replica)
      : trainer_(&trainer), exclusion_(trainer.exclude, replica) {}

  Excluded ExclusionOf(const Shard& shard) const;
  bool TrainerExcludes(const std::string& name) const;
  // Whether the shard's name has a say in the choice.
  bool Votes(const Shard& shard) const;
  bool FitAsTheyAre(const Layouts& replica) const;
  void Choose(const Layouts& replica);
  void Adopt(Spellings spelling);
  absl::Status CheckPassesThrough(const std::string& name, const Format& format) const;
  absl::Status Quantize(const std::string& name, const std::shared_ptr<const Format>& format);

  const TrainerPlan* trainer_;
  Exclusion exclusion_;
  Spellings spelling_ = kOwnSpelling;          // The replica's.
  bool respelt_ = false;                       // The trainer's is not its own.
  std::optional<TrainerPlan::Index> index_;    // Unless it is the trainer's own.
  absl::flat_hash_set<std::string> excluded_;  // The names that `index_` lacks for that reason.
  std::vector<QuantizedWeight> quantized_;
  std::vector<std::pair<const CanonicalTensor*, uint32_t>> outputs_;  // Each with its origin.
  // Each with whether it is excluded, where that follows from its weight.
  absl::flat_hash_map<std::string, std::optional<Excluded>> quantized_names_;
};

}  // namespace weightsync::plan
