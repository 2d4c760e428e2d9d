#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "agent/plan/exclusion.h"
#include "agent/plan/trainer_plan.h"

namespace weightsync::plan {

// Which of the trainer's tensors each of a replica's shards stands for.
//
// Either side may know several spellings of the model. One of each is chosen for the whole replica, never
// name by name, because a name can mean different tensors in different spellings: the pair under which most
// of the replica's elements have a counterpart and, of equals, the one with the lowest numbers.
class Counterparts {
 public:
  // `trainer` must outlive this.
  Counterparts(const TrainerPlan& trainer, const Layouts& replica);

  const TrainerPlan& trainer() const { return *trainer_; }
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
  // Whether the shard's name has a say in the choice.
  bool Votes(const Shard& shard) const;
  bool FitAsTheyAre(const Layouts& replica) const;
  void Choose(const Layouts& replica);
  void Adopt(Spellings spelling);

  const TrainerPlan* trainer_;
  Exclusion exclusion_;
  Spellings spelling_ = kOwnSpelling;          // The replica's.
  std::optional<TrainerPlan::Index> index_;    // Unless it is the trainer's own.
  absl::flat_hash_set<std::string> excluded_;  // The names that `index_` lacks for that reason.
};

}  // namespace weightsync::plan
