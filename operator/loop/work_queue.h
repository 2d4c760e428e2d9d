#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "common/backoff.h"

namespace weightsync {

// Runs a handler for keys, in the order that they fall due. A key waits once however often it is added, and
// is never handled by two threads at a time. One that fails is retried with back-off. Thread-safe.
class WorkQueue {
 public:
  using Handler = std::function<absl::Status(const std::string& key)>;

  ~WorkQueue() { Stop(); }

  void Start(int threads, const Handler& handler);
  // Waits for the handlers that are running. Keys may still be added, to no effect.
  void Stop();

  // It does not cut a back-off short: the changes that follow a failure seldom mend it.
  void Add(const std::string& key, Duration delay = Duration::zero());
  size_t depth() const;

 private:
  struct Entry {
    std::optional<Time> due;
    Time not_before;
    Backoff backoff;
    bool running = false;
  };

  void Work(const Handler& handler);
  void Schedule(const std::string& key, Entry& entry, Time due) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  // The entries that are due and not running.
  std::set<std::pair<Time, std::string>> waiting_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace weightsync
