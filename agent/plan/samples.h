#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "agent/plan/replica_plan.h"

namespace weightsync::plan {

// A tensor's values at some of the points of pb::Samples.
struct Sample {
  static constexpr int kPoints = 64;

  uint64_t points = 0;
  std::array<float, kPoints> values{};
};

// The salts of the tensors of a trainer rank's quantised shards, in their order.
using OutputSalts = std::vector<uint64_t>;
OutputSalts SaltsOf(const pb::SourcePlan& plan);

// A few values of each of the trainer's tensors. An engine that has loaded the same checkpoint, or one that
// training has not led far from, holds nearly the same, so they show which tensor its memory really is.
class TrainerSamples {
 public:
  // `outputs` and `messages` are by rank. `trainer` was made from `layouts`, and must outlive this.
  TrainerSamples(const TrainerPlan& trainer, const Layouts& layouts, const std::vector<OutputSalts>& outputs,
                 const std::vector<const pb::Samples*>& messages);

  // Says which of a replica's tensors hold one another's values, or their own transposed or reordered. It
  // says nothing without such evidence, as for an engine that starts from random weights.
  std::string FindMisplaced(const ReplicaPlan& replica, const std::vector<const pb::Samples*>& messages,
                            const std::vector<std::string>& skip) const;

 private:
  const TrainerPlan& trainer_;
  absl::flat_hash_map<uint64_t, Sample> samples_;  // By the salt of their tensor.
};

}  // namespace weightsync::plan
