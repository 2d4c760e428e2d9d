#include "common/timer.h"

namespace weightsync {

Timer::~Timer() {
  absl::MutexLock lock(&mutex_);
  stopping_ = true;
}

std::shared_ptr<const void> Timer::Every(Duration period, std::function<void()> task) {
  absl::MutexLock lock(&mutex_);
  const auto entry = tasks_.insert(tasks_.end(), {period, Clock::now() + period, std::move(task)});
  next_ = std::min(next_, entry->due);
  return {this, [this, entry](const void*) {
            absl::MutexLock cancel(&mutex_);
            tasks_.erase(entry);
          }};
}

void Timer::Run() {
  absl::MutexLock lock(&mutex_);
  while (!stopping_) {
    AwaitUntil(mutex_, next_, [this, awaited = next_]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return stopping_ || next_ != awaited;
    });
    next_ = Time::max();
    for (Task& task : tasks_) {
      if (Clock::now() >= task.due) {
        task.run();
        task.due = Clock::now() + task.period;
      }
      next_ = std::min(next_, task.due);
    }
  }
}

}  // namespace weightsync
