#pragma once

#include <memory>

#include "agent/publish/trainer_store.h"
#include "agent/window/rank_memory.h"

namespace weightsync::publish {

// The shards that a trainer's rank makes by quantising, which are numbered after its own. The rank keeps them
// from one publish until the next, or until its layout changes.
class QuantizedShards {
 public:
  explicit QuantizedShards(const RankMemory& own) : own_(own) {}

  // The rank's, with those shards.
  const RankMemory& memory() const { return all_; }
  // Before each call.
  void Follow();
  // Whether `plan` has other shards than the rank knows. If so, they are forgotten here.
  bool Outdated(const std::shared_ptr<const RankPlan>& plan);
  // The rank has been told of that plan's.
  absl::Status Adopt(const std::shared_ptr<const RankPlan>& plan);

 private:
  const RankMemory& own_;
  RankMemory all_;
  std::shared_ptr<const Layout> own_layout_;
  std::shared_ptr<const RankPlan> adopted_;  // Null if it has no such shards.
};

}  // namespace weightsync::publish
