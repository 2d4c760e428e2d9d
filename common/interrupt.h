#pragma once

#include <functional>
#include <list>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "common/clock.h"

namespace weightsync {

// Lets one thread end another's waits. The first cause sticks.
class Interrupt {
 public:
  using Wake = std::function<void(const absl::Status& cause)>;

  // While it lives, `wake` runs when the interrupt is raised, or at once if it has been.
  // `wake` must not use the interrupt.
  class Watch {
   public:
    Watch(Interrupt& interrupt, Wake wake);
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

   private:
    Interrupt& interrupt_;
    std::list<Wake>::iterator entry_;
  };

  void Raise(const absl::Status& cause);
  absl::Status status() const;
  // False if the interrupt was raised before `duration` had passed.
  bool Sleep(Duration duration) const;

 private:
  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::list<Wake> watches_ ABSL_GUARDED_BY(mutex_);
};

// What ends a wait early.
struct Wait {
  Time deadline;
  Interrupt& interrupt;
};

}  // namespace weightsync
