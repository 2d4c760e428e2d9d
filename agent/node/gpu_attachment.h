#pragma once

#include "agent/node/node.h"
#include "agent/window/rank_memory.h"

namespace weightsync::node {

// Keeps a rank's device window on the GPU that its tensors are on. Whatever stands in the way leaves the rank
// with its host window, and a note. Used from the rank's thread.
class GpuAttachment {
 public:
  GpuAttachment(Node& node, uint64_t member, const RankMemory& memory)
      : node_(node), member_(member), memory_(memory) {}
  ~GpuAttachment() { node_.fallbacks().OfRank(member_, ""); }

  // Before a call's first batch. It fails only if the rank does not answer.
  absl::Status Follow(const pb::Call& call, Duration timeout);

  bool has_window() const { return has_window_; }
  // Null unless it has a device window.
  Gpu* window_gpu() const { return has_window_ ? context_->gpu().get() : nullptr; }
  // Null if the agent cannot use the rank's GPU.
  const std::shared_ptr<transport::GpuContext>& context() const { return context_; }
  // The fallbacks that the rank is on, the slowest first.
  std::vector<pb::Reason> Reasons() const;

 private:
  absl::Status Attach(Duration timeout, const Wait& wait);
  // False until the GPU's self-test has ended.
  bool AwaitOpening(Duration patience, const Wait& wait);
  absl::Status Detach(const Wait& wait);
  // Notes the cause, and puts the next try off. That is no failure of the call.
  absl::Status GiveUp(absl::string_view cause);

  Node& node_;
  const uint64_t member_;
  const RankMemory& memory_;
  pb::DeviceClaim claim_;
  std::shared_ptr<const gpu::Gpus::Opening> opening_;
  std::shared_ptr<transport::GpuContext> context_;
  bool has_window_ = false;
  std::string cause_;
  std::string executor_failure_;
  Backoff backoff_;
};

}  // namespace weightsync::node
