#pragma once

#include <sys/eventfd.h>

#include <deque>
#include <functional>

#include "absl/synchronization/mutex.h"
#include "common/descriptor.h"

namespace weightsync::transport::rdma {

// The tasks for a thread that sleeps in poll(). Thread-safe.
class Mailbox {
 public:
  using Task = std::function<void()>;

  // Makes the descriptor. False, with errno set, if there is none to be had.
  bool Open() {
    absl::MutexLock lock(&mutex_);
    if (!bell_.valid()) bell_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    return bell_.valid();
  }

  // False once the mailbox has closed.
  bool Post(Task task) {
    absl::MutexLock lock(&mutex_);
    if (closed_) return false;
    tasks_.push_back(std::move(task));
    if (std::exchange(asleep_, false)) eventfd_write(bell_.get(), 1);
    return true;
  }
  // Null if there is none. If so and `last` is set, the mailbox closes.
  Task Take(bool last = false) {
    absl::MutexLock lock(&mutex_);
    closed_ |= last && tasks_.empty();
    if (tasks_.empty()) return nullptr;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  // A descriptor that the next task makes readable, or a negative number if a task is waiting. Only a sleeper
  // costs Post a system call.
  int FallAsleep() {
    absl::MutexLock lock(&mutex_);
    asleep_ = tasks_.empty();
    return asleep_ ? bell_.get() : -1;
  }
  void WakeUp() {
    absl::MutexLock lock(&mutex_);
    eventfd_t rings = 0;
    if (!std::exchange(asleep_, false)) eventfd_read(bell_.get(), &rings);
  }

 private:
  absl::Mutex mutex_;
  Descriptor bell_ ABSL_GUARDED_BY(mutex_);
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  bool asleep_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace weightsync::transport::rdma
