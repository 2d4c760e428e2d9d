#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/clock.h"

namespace weightsync::store {

// The ids of the pieces that each of the last few versions changed, for subscribers to follow as they are
// recorded. One that falls further behind skips versions, and its rounds fetch what it missed. Thread-safe.
class ChangeLog {
 public:
  // A reader's place: the version that it is in, and how many of its changes it has had.
  struct Cursor {
    uint64_t version;
    size_t read = 0;
  };
  struct News {
    uint64_t version;
    std::vector<uint64_t> pieces;
    bool closed;  // The version has no more changes.
  };

  // Forgets this version and all later ones, whose numbers a new coordinator may use again.
  void Rewind(uint64_t version);
  // Ignored if the version is closed.
  void Record(uint64_t version, std::span<const uint64_t> pieces);
  void CloseThrough(uint64_t version) {
    absl::MutexLock lock(&mutex_);
    closed_ = std::max(closed_, version);
  }
  uint64_t closed() const {
    absl::ReaderMutexLock lock(&mutex_);
    return closed_;
  }
  // The changes past `cursor`, which moves on. Nothing if there are none by the deadline.
  std::optional<News> Read(Cursor& cursor, Time deadline) const;

 private:
  mutable absl::Mutex mutex_;
  uint64_t closed_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, std::vector<uint64_t>> versions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::store
