#include "operator/loop/work_queue.h"

namespace weightsync {
namespace {

constexpr std::chrono::milliseconds kFirstRetry(20);
constexpr std::chrono::seconds kLongestRetry(20);

}  // namespace

void WorkQueue::Start(int threads, const Handler& handler) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this, handler] { Work(handler); });
}

void WorkQueue::Stop() {
  mutex_.Lock();
  stopped_ = true;
  changed_.SignalAll();
  mutex_.Unlock();
  threads_.clear();
}

void WorkQueue::Add(const std::string& key, Duration delay) {
  absl::MutexLock lock(&mutex_);
  Schedule(key, entries_[key], Clock::now() + delay);
}

size_t WorkQueue::depth() const {
  absl::MutexLock lock(&mutex_);
  return waiting_.size();
}

void WorkQueue::Schedule(const std::string& key, Entry& entry, Time due) {
  if (entry.due) waiting_.erase({*entry.due, key});
  entry.due = std::max(entry.not_before, std::min(entry.due.value_or(due), due));
  if (entry.running) return;
  waiting_.emplace(*entry.due, key);
  changed_.Signal();
}

void WorkQueue::Work(const Handler& handler) {
  absl::MutexLock lock(&mutex_);
  while (!stopped_) {
    const Time now = Clock::now();
    if (waiting_.empty() || waiting_.begin()->first > now) {
      changed_.WaitWithTimeout(&mutex_, waiting_.empty() ? absl::InfiniteDuration()
                                                         : absl::FromChrono(waiting_.begin()->first - now));
      continue;
    }
    const std::string key = waiting_.extract(waiting_.begin()).value().second;
    Entry& entry = entries_[key];
    entry.due.reset();
    entry.running = true;
    changed_.Signal();  // Another thread must now watch for the next key.
    mutex_.Unlock();
    const bool ok = handler(key).ok();
    mutex_.Lock();
    entry.running = false;
    if (ok) {
      entry.backoff.Reset();
    } else {
      entry.due = entry.not_before = Clock::now() + entry.backoff.Fail(kFirstRetry, kLongestRetry);
    }
    if (entry.due) {
      Schedule(key, entry, *entry.due);
    } else {
      entries_.erase(key);
    }
  }
}

}  // namespace weightsync
