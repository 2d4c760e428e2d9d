#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "agent/kernels/kernels.h"

namespace weightsync::kernels {

// Walks two views of one extent together, in row-major order, by the longest runs of elements that are
// contiguous in both. To walk one view, pass it twice. Offsets are in bytes from each view's `data`.
class RunCursor {
 public:
  struct Axis {
    int64_t extent;
    int64_t first_stride;
    int64_t second_stride;
    int64_t index = 0;
  };

  RunCursor(const ConstView& first, const ConstView& second);

  // In elements. All runs are equally long.
  int64_t length() const { return length_; }
  // Those that lie outside a run, innermost first.
  std::span<const Axis> axes() const { return {axes_.data(), axes_.size()}; }
  int64_t first_offset() const { return first_offset_; }
  int64_t second_offset() const { return second_offset_; }

  // After the last run it returns false and is at the first run again.
  bool Next() {
    for (Axis& axis : axes_) {
      if (++axis.index < axis.extent) {
        first_offset_ += axis.first_stride;
        second_offset_ += axis.second_stride;
        return true;
      }
      axis.index = 0;
      first_offset_ -= (axis.extent - 1) * axis.first_stride;
      second_offset_ -= (axis.extent - 1) * axis.second_stride;
    }
    return false;
  }

 private:
  absl::InlinedVector<Axis, 4> axes_;
  int64_t length_ = 1;
  int64_t first_offset_ = 0;
  int64_t second_offset_ = 0;
};

// Kernels::Copy for host memory.
void CopyRuns(const View& to, const ConstView& from);

}  // namespace weightsync::kernels
