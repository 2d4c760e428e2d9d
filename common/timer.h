#pragma once

#include <functional>
#include <list>
#include <memory>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "common/clock.h"

namespace weightsync {

// One thread for all of a process's periodic work. It outlives its tasks. Thread-safe.
class Timer {
 public:
  Timer() : thread_([this] { Run(); }) {}
  ~Timer();

  // Runs `task` once in each `period` until the result is dropped, which waits for a run that is under way.
  // The task must be brief, and must not use the timer.
  [[nodiscard]] std::shared_ptr<const void> Every(Duration period, std::function<void()> task);

 private:
  struct Task {
    Duration period;
    Time due;
    std::function<void()> run;
  };

  void Run();

  absl::Mutex mutex_;
  std::list<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  Time next_ ABSL_GUARDED_BY(mutex_) = Time::max();
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace weightsync
