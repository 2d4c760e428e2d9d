#pragma once

#include <map>
#include <memory>
#include <string>
#include <thread>

#include "agent/sync/coordinator/coordinator.h"
#include "common/interrupt.h"
#include "common/metrics.h"
#include "common/queue.h"

namespace weightsync {

// Gives a Coordinator a lock, a clock and a queue to each node. Thread-safe.
class CoordinatorHost {
 public:
  explicit CoordinatorHost(const Spec& spec);
  ~CoordinatorHost() { Close(); }

  void SetSpec(const Spec& spec);
  // Closes every link's queue, now and later.
  void Close();

  // `directives` is used until Detach.
  LinkId Attach(const pb::NodeHello& hello, Queue<pb::Directive>& directives);
  void Handle(LinkId link, const pb::Event& event);
  void Detach(LinkId link);

  pb::Roster Observe();
  void Collect(const std::string& sync, Scrape& scrape);

 private:
  // Read once, so that the times which it gives do not jitter.
  const Time unix_epoch_ = Clock::now() - std::chrono::system_clock::now().time_since_epoch();
  absl::Mutex mutex_;
  std::map<LinkId, Queue<pb::Directive>*> links_ ABSL_GUARDED_BY(mutex_);
  LinkId last_link_ ABSL_GUARDED_BY(mutex_) = 0;
  Coordinator coordinator_ ABSL_GUARDED_BY(mutex_);
  Interrupt stop_;
  std::jthread ticker_;
};

}  // namespace weightsync
