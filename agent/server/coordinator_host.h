#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"
#include "agent/sync/coordinator/coordinator.h"
#include "agent/sync/coordinator/polls.h"
#include "common/interrupt.h"
#include "common/metrics.h"
#include "common/queue.h"

namespace weightsync {

// Gives a Coordinator a lock, a clock and a queue to each node. Planning can hold it for long, so only the
// sync's own links wait for it, and nothing that serves the agent's other syncs too. Thread-safe.
class CoordinatorHost {
 public:
  explicit CoordinatorHost(const Spec& spec);
  ~CoordinatorHost() { Close(); }

  // It applies from the next event on.
  void SetSpec(const Spec& spec);
  // Closes every link's queue, now and later.
  void Close();

  // `directives` is used until Detach.
  LinkId Attach(const pb::NodeHello& hello, Queue<pb::Directive>& directives);
  void Handle(LinkId link, const pb::Event& event);
  void Detach(LinkId link);

  // As it was a moment ago.
  pb::Roster Observe();
  void Collect(const std::string& sync, Scrape& scrape);

 private:
  // With the newest spec.
  Coordinator& Current() ABSL_EXCLUSIVE_LOCKS_REQUIRED(work_mutex_);
  void Tick();
  void Post(LinkId link, pb::Directive directive) ABSL_LOCKS_EXCLUDED(mutex_);
  void Refresh() ABSL_EXCLUSIVE_LOCKS_REQUIRED(work_mutex_);
  // Runs `work` with the coordinator, unless that is busy for long.
  void IfFree(absl::FunctionRef<void()> work);
  void Poll(LinkId link, const pb::Event& event);
  int64_t UnixMicros() const;

  // Read once, so that the times which it gives do not jitter.
  const Time unix_epoch_ = Clock::now() - std::chrono::system_clock::now().time_since_epoch();
  absl::Mutex work_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  Coordinator coordinator_ ABSL_GUARDED_BY(work_mutex_);
  absl::Mutex polls_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  Polls polls_ ABSL_GUARDED_BY(polls_mutex_){std::bind_front(&CoordinatorHost::Post, this)};
  absl::Mutex mutex_;
  std::map<LinkId, Queue<pb::Directive>*> links_ ABSL_GUARDED_BY(mutex_);
  std::map<LinkId, std::string> addresses_ ABSL_GUARDED_BY(mutex_);
  LinkId last_link_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Spec> next_spec_ ABSL_GUARDED_BY(mutex_);
  pb::Roster roster_ ABSL_GUARDED_BY(mutex_);
  Interrupt stop_;
  std::jthread ticker_;
};

}  // namespace weightsync
