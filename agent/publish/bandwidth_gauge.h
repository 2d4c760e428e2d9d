#pragma once

#include <cstdint>

#include "absl/synchronization/mutex.h"
#include "common/clock.h"

namespace weightsync::publish {

// Measures how fast whole pieces leave a trainer's node, and so says when they would arrive sooner than their
// changes. Thread-safe.
class BandwidthGauge {
 public:
  // A `fixed_rate` other than zero, in bytes a second, stands in for the measurement.
  BandwidthGauge(int threads, int64_t fixed_rate) : threads_(threads), fixed_rate_(fixed_rate) {}

  // A batch with these bytes of whole pieces was handed to the network over that time.
  void Note(int64_t bytes, Time begin, Time end);
  // Zero if it is not known.
  int64_t rate() const {
    absl::ReaderMutexLock lock(&mutex_);
    return fixed_rate_ != 0 ? fixed_rate_ : rate_;
  }

  // The most changes that are worth encoding in a piece, at that rate.
  int64_t MostChanges(int64_t elements, int width, int64_t rate) const;

 private:
  const int threads_;
  const int64_t fixed_rate_;
  mutable absl::Mutex mutex_;
  // Batches that follow one another closely, on whichever streams.
  Time burst_begin_ ABSL_GUARDED_BY(mutex_);
  Time burst_end_ ABSL_GUARDED_BY(mutex_);
  int64_t burst_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t rate_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Past one half, patching costs the engine more than the bytes save on any link.
constexpr int64_t MostChangesEver(int64_t elements) { return elements / 2; }

}  // namespace weightsync::publish
