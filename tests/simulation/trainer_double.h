#pragma once

#include <string>

#include "tests/simulation/model.h"
#include "tests/simulation/role_double.h"

namespace weightsync::simulation {

// Stands for a Publisher's own part, with an optimizer that marks each element that changes.
class TrainerDouble final : public RoleDouble {
 public:
  TrainerDouble(Sharding sharding, const Weights& weights) : sharding_(sharding), weights_(weights) {}

  // `adapter_config` is published under lora.mode Adapter.
  void Train(const Weights& next, std::string adapter_config);

  void FillJoin(pb::Join& join) const override;
  void BeginCall(pb::Call& call) override;
  absl::Status RunHook(const pb::Hook& hook, pb::Ack& ack) override;
  absl::Status RunBatch(const pb::Batch& batch, const Memories& memories) override;
  void EndCall(const pb::Call& call, const absl::StatusOr<pb::Report>& report) override;

 private:
  const Sharding sharding_;
  Weights weights_;
  std::string adapter_config_;
  uint64_t publishes_ = 0;
  bool marking_ = false;  // The last publish used the AdamW detector.
  Weights marks_ = {};    // Not zero where an element has changed.
  uint64_t marked_since_ = 0;
};

}  // namespace weightsync::simulation
