#pragma once

#include <cstdint>
#include <unordered_map>

#include "absl/status/statusor.h"
#include "agent/executor/executor.h"
#include "window.pb.h"

namespace weightsync::simulation {

// The part of a ClientDouble that differs between a trainer's rank and an engine's. It holds the weights.
class RoleDouble {
 public:
  using Memories = std::unordered_map<uint32_t, executor::Memory>;

  virtual ~RoleDouble() = default;

  // These two add what the agent must know of the rank.
  virtual void FillJoin(pb::Join& join) const = 0;
  virtual void BeginCall(pb::Call& call) = 0;
  // An error from these two stands for an exception in the user's code.
  virtual absl::Status RunHook(const pb::Hook& hook, pb::Ack& ack) = 0;
  virtual absl::Status RunBatch(const pb::Batch& batch, const Memories& memories) = 0;
  virtual void EndCall(const pb::Call& call, const absl::StatusOr<pb::Report>& report) = 0;
};

}  // namespace weightsync::simulation
