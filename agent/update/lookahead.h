#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "common/interrupt.h"

namespace weightsync::update {

// Says when an idle engine rank should prepare for a new version. A call takes precedence.
// Thread-safe.
class Lookahead {
 public:
  // `wake` must not block. The rank's thread answers it with Run.
  void OnDue(std::function<void()> wake);

  void NoteCommit(uint64_t version);
  void BeginCall();
  // The rank now follows the versions after `held`, or none if that is zero.
  void EndCall(uint64_t held);

  // Calls `prepare` if that is still due. The interrupt is raised when it no longer is.
  void Run(const std::function<void(uint64_t version, Interrupt&)>& prepare);
  // The newest version, up to `version`, that the rank has nothing more to prepare for.
  uint64_t Prepared(uint64_t version) const {
    absl::MutexLock lock(&mutex_);
    return due_ != nullptr ? std::min(version, passed_) : version;
  }

 private:
  void Restart() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  std::function<void()> wake_ ABSL_GUARDED_BY(mutex_);
  uint64_t committed_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t passed_ ABSL_GUARDED_BY(mutex_) = 0;  // What the rank holds or has prepared for, or zero.
  int calls_ ABSL_GUARDED_BY(mutex_) = 0;
  std::shared_ptr<Interrupt> due_ ABSL_GUARDED_BY(mutex_);  // Null unless preparing is due or under way.
};

}  // namespace weightsync::update
