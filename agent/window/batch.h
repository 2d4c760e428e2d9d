#pragma once

#include <span>
#include <string>
#include <vector>

#include "agent/window/step.h"
#include "agent/window/window.h"

namespace weightsync::window {

// The steps that share a slot. The host slot holds their bytes and changes, then their list, and then the
// rank's results. Bytes that go to or come from a device are in the device slot of the same number.
class Batch {
 public:
  struct Room {
    int64_t host_bytes;
    int64_t device_bytes;
    bool on_gpu;
  };

  // The most changes that one step can carry in a slot of that size.
  static int64_t MostChanges(int64_t slot_bytes, int width);

  // Moves the step in, unless it does not fit.
  bool TryAdd(Step& step, const Room& room);
  void Clear();

  std::span<const Step> steps() const { return steps_; }
  int64_t list_offset() const { return host_end_; }
  int64_t list_bytes() const { return list_bytes_; }
  // The total size of the steps' regions.
  int64_t covered_bytes() const { return covered_bytes_; }
  // These describe Collect's work if `collecting`, and otherwise Prepare's. It is brief as Step::brief
  // defines it, and idle if it moves no weights.
  bool brief(bool collecting) const { return !(collecting ? collect_ : prepare_).slow; }
  bool idle(bool collecting) const { return !(collecting ? collect_ : prepare_).moves; }

  // The agent's work on slot `index` before the rank's, and after it. `rank` names the rank in errors.
  absl::Status Prepare(int index, const Window& host, const Window* device) const;
  absl::Status Collect(int index, const Window& host, const Window* device, const std::string& rank) const;

 private:
  struct Work {
    bool slow = false;
    bool moves = false;
  };

  int64_t results_offset() const { return host_end_ + list::Aligned(list_bytes_); }
  // Copies the device slot to or from the twins. After reads, it returns their fingerprints in order.
  absl::StatusOr<std::vector<uint64_t>> CopyOnDevice(list::Op op, int index, const Window* device) const;

  std::vector<Step> steps_;
  std::vector<int64_t> offsets_;  // Of each step's bytes or changes, in its slot.
  int64_t host_end_ = 0;
  int64_t device_end_ = 0;
  int64_t list_bytes_ = 0;
  int64_t covered_bytes_ = 0;
  Work prepare_;
  Work collect_;
};

}  // namespace weightsync::window
