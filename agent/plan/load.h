#pragma once

#include <cstdint>
#include <vector>

#include "agent/plan/trainer_plan.h"

namespace weightsync {

// An upper bound on the size of each trainer rank's pb::SourcePlan, known before any is written.
class Load {
 public:
  explicit Load(size_t ranks) : bytes_(ranks) {}
  // With no replica.
  static Load OfOwnBlocks(const TrainerPlan& trainer);

  void AddBlocks(const CanonicalTensor& tensor, const Dtype& as);
  // Returns how many pieces the engine's shard has.
  int64_t AddPieces(const CanonicalTensor& tensor, const Shard& shard);

  int64_t bytes(size_t rank) const { return bytes_[rank]; }

 private:
  std::vector<int64_t> bytes_;
};

}  // namespace weightsync
