#pragma once

#include <deque>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "common/clock.h"

namespace weightsync {

// Hands items from any threads to one. Pushing never blocks.
template <typename T>
class Queue {
 public:
  void Push(T item) {
    absl::MutexLock lock(&mutex_);
    if (!closed_) items_.push_back(std::move(item));
  }

  // What is queued can still be popped.
  void Close() {
    absl::MutexLock lock(&mutex_);
    closed_ = true;
  }

  bool closed() {
    absl::MutexLock lock(&mutex_);
    return closed_;
  }

  // Nothing at the deadline, or when the queue is closed and empty.
  std::optional<T> Pop(Time deadline = Time::max()) {
    absl::MutexLock lock(&mutex_);
    AwaitUntil(mutex_, deadline,
               [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return closed_ || !items_.empty(); });
    if (items_.empty()) return std::nullopt;
    T item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

 private:
  absl::Mutex mutex_;
  std::deque<T> items_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace weightsync
