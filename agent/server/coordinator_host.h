#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"
#include "agent/coordinator/roster.h"
#include "agent/coordinator/status_requests.h"
#include "agent/memory/ledger.h"
#include "common/interrupt.h"
#include "common/metrics.h"
#include "common/queue.h"

namespace weightsync::server {

// Gives a Coordinator a lock, a clock and a queue to each node. Planning can hold it for long, so only the
// sync's own connections wait for it, and nothing that serves the agent's other syncs too. Thread-safe.
class CoordinatorHost {
 public:
  using ConnectionId = coordinator::ConnectionId;

  static absl::StatusOr<std::shared_ptr<CoordinatorHost>> Start(const Account& account, const Spec& spec);
  ~CoordinatorHost() { Close(); }

  // The spec applies from the next event on.
  void SetSpec(const Spec& spec) {
    absl::MutexLock lock(&mutex_);
    next_spec_ = spec;
  }
  // Closes every connection's queue, now and later.
  void Close();

  // `directives` is used until Detach.
  ConnectionId Attach(const pb::NodeHello& hello, Queue<pb::Directive>& directives);
  void Handle(ConnectionId connection, const pb::Event& event);
  void Detach(ConnectionId connection);

  // The roster as it was last refreshed. It does not wait for the coordinator.
  pb::Roster Observe() {
    absl::MutexLock lock(&mutex_);
    return roster_;
  }
  void Collect(const std::string& sync, Scrape& scrape);

 private:
  CoordinatorHost(const Account& account, const Spec& spec);
  // The coordinator, after giving it any spec that is waiting.
  coordinator::Coordinator& Current() ABSL_EXCLUSIVE_LOCKS_REQUIRED(work_mutex_);
  void Tick();
  void Post(ConnectionId connection, pb::Directive directive) ABSL_LOCKS_EXCLUDED(mutex_);
  void Refresh() ABSL_EXCLUSIVE_LOCKS_REQUIRED(work_mutex_);
  // Runs `work` with the coordinator, unless that is busy for long.
  void IfFree(absl::FunctionRef<void()> work);
  void HandleStatus(ConnectionId connection, const pb::Event& event);
  int64_t UnixMicros() const;

  // Read once, so that the times which it gives do not jitter.
  const Time unix_epoch_ = Clock::now() - std::chrono::system_clock::now().time_since_epoch();
  absl::Mutex work_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  coordinator::Coordinator coordinator_ ABSL_GUARDED_BY(work_mutex_);
  coordinator::Roster observer_ ABSL_GUARDED_BY(work_mutex_);
  memory::Charge plans_ ABSL_GUARDED_BY(work_mutex_);
  absl::Mutex status_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  coordinator::StatusRequests status_requests_ ABSL_GUARDED_BY(status_mutex_){
      std::bind_front(&CoordinatorHost::Post, this)};
  absl::Mutex mutex_;
  std::map<ConnectionId, Queue<pb::Directive>*> connections_ ABSL_GUARDED_BY(mutex_);
  std::map<ConnectionId, std::string> addresses_ ABSL_GUARDED_BY(mutex_);
  ConnectionId last_connection_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<Spec> next_spec_ ABSL_GUARDED_BY(mutex_);
  pb::Roster roster_ ABSL_GUARDED_BY(mutex_);
  Interrupt stop_;
  std::jthread ticker_;
};

}  // namespace weightsync::server
