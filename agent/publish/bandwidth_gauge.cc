#include "agent/publish/bandwidth_gauge.h"

#include <algorithm>

namespace weightsync::publish {

constexpr std::chrono::milliseconds kLongestGap(100);
// Buffers swallow the first few megabytes at any rate.
constexpr int64_t kLeastBurst = 64 << 20;
// The CPU's time for one change, beyond what a whole piece costs it. docs/performance.md has the measurement.
constexpr double kChangeSeconds = 14e-9;
// A rank keeps only a few threads busy.
constexpr int kMostThreads = 16;

void BandwidthGauge::Note(int64_t bytes, Time begin, Time end) {
  absl::MutexLock lock(&mutex_);
  if (burst_bytes_ == 0 || begin > burst_end_ + kLongestGap) {
    burst_begin_ = begin;
    burst_bytes_ = 0;
  }
  burst_end_ = std::max(burst_end_, end);
  burst_bytes_ += bytes;
  const double seconds = std::chrono::duration<double>(burst_end_ - burst_begin_).count();
  if (burst_bytes_ >= kLeastBurst && seconds > 0)
    rate_ = static_cast<int64_t>(static_cast<double>(burst_bytes_) / seconds);
}

int64_t BandwidthGauge::MostChanges(int64_t elements, int width, int64_t rate) const {
  // In bytes of the link's time. A change also takes about one byte itself.
  const double change = 1 + static_cast<double>(rate) * kChangeSeconds / std::min(threads_, kMostThreads);
  return std::min(MostChangesEver(elements),
                  static_cast<int64_t>(static_cast<double>(elements * width) / change));
}

}  // namespace weightsync::publish
