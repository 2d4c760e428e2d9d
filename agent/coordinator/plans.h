#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "agent/coordinator/rank_group.h"
#include "agent/plan/replica_plan.h"
#include "agent/plan/samples.h"
#include "common/spec.h"

namespace weightsync::coordinator {

// The plans for one trainer layout. Replicas of the same layout share theirs, or their refusal.
class Plans {
 public:
  Plans(const RankGroup& trainer, const Spec& spec, uint64_t key, bool may_share)
      : key_(key), trainer_(plan::PlanTrainer(trainer.layouts(), spec.exclude, spec.lora, may_share)) {}
  // The replicas' plans point to the trainer's.
  Plans(const Plans&) = delete;
  Plans& operator=(const Plans&) = delete;

  uint64_t key() const { return key_; }
  const absl::StatusOr<plan::TrainerPlan>& trainer() const { return trainer_; }

  // Of the first version under these plans, or a later one. Null if this coordinator has committed none.
  const plan::TrainerSamples* samples() const { return samples_.get(); }
  bool wants_samples() const { return wants_samples_; }
  void WantSamples() { wants_samples_ = true; }
  // From the Done of each of the trainer's ranks.
  void TakeSamples(const RankGroup& trainer, const std::vector<plan::OutputSalts>& outputs);

  // How many shards of codes and scales the replicas' plans have derived from the trainer's.
  int64_t QuantizedShards() const;

  // Every rank of `replica` must have joined.
  absl::StatusOr<const plan::ReplicaPlan*> For(const RankGroup& replica);
  // Takes the layouts of each group's present replicas, and drops all other plans. A group with no replica
  // keeps those it had: they are the best guess at what its restarting engines will need. The `refused`
  // layouts stay too, so that they are not planned again at each publish.
  void KeepOnly(std::map<std::string, std::set<uint64_t>> layouts, const std::set<uint64_t>& refused);
  // The plans that the trainer is to serve, by layout. Each of its nodes is sent its part of them in one
  // message, so a layout that does not fit beside the older ones is refused until it does. Fails if not even
  // the trainer's own blocks fit.
  absl::StatusOr<std::map<uint64_t, const plan::ReplicaPlan*>> Serve(const RankGroup& trainer);

 private:
  struct Entry {
    absl::StatusOr<plan::ReplicaPlan> plan;
    uint64_t arrival;
    absl::Status crowding;
    int64_t quantized_shards = 0;
  };

  uint64_t key_;
  absl::StatusOr<plan::TrainerPlan> trainer_;
  std::unique_ptr<plan::TrainerSamples> samples_;
  bool wants_samples_ = true;
  std::optional<plan::Load> own_load_;
  std::map<uint64_t, Entry> replicas_;
  uint64_t arrivals_ = 0;
  std::map<std::string, std::set<uint64_t>> kept_;
};

}  // namespace weightsync::coordinator
