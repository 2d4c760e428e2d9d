#pragma once

#include "agent/sync/node.h"
#include "agent/sync/port.h"

namespace weightsync {

// Keeps a rank's device window on the GPU that its tensors are on. Whatever stands in the way leaves the rank
// with its host window, and a note. Used from the rank's thread.
class Attachment {
 public:
  Attachment(Node& node, uint64_t member, const Port& port) : node_(node), member_(member), port_(port) {}
  ~Attachment() { node_.detours().OfRank(member_, ""); }

  // Before a call's first batch. It fails only if the rank does not answer.
  absl::Status Follow(const pb::Call& call, Duration timeout);

  bool has_window() const { return has_window_; }
  // Null if the agent cannot use the rank's GPU.
  const std::shared_ptr<Seat>& seat() const { return seat_; }
  // Sentences, or nothing.
  std::string ExecutorNote() const;
  std::string WindowNote() const;
  std::string PinningNote() const;

 private:
  absl::Status Attach(Duration timeout, const Wait& wait);
  // False until the GPU's self-test has ended.
  bool AwaitOpening(Duration patience, const Wait& wait);
  absl::Status Detach(const Wait& wait);
  // Notes the cause, and puts the next try off.
  absl::Status GiveUp(absl::string_view cause);

  Node& node_;
  const uint64_t member_;
  const Port& port_;
  pb::DeviceClaim claim_;
  std::shared_ptr<const Gpus::Opening> opening_;
  std::shared_ptr<Seat> seat_;
  bool has_window_ = false;
  std::string cause_;
  std::string executor_failure_;
  int failures_ = 0;
  Time next_try_;
};

}  // namespace weightsync
