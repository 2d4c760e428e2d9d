#pragma once

#include <map>
#include <string>

#include "operator/loop/cache.h"
#include "operator/loop/work_queue.h"
#include "operator/reconcile/reconcile.h"

namespace weightsync {

// Writes the readiness gate of each pod that lists it. A pod that several resources select must be current
// in all of them. Thread-safe.
class Gatekeeper {
 public:
  Gatekeeper(kube::ApiClient& api, Cache<Pod>& pods, const Cache<Resource>& resources, Interrupt& stop)
      : api_(api), pods_(pods), resources_(resources), stop_(stop) {}

  // Once both caches are whole.
  void Start();
  void Stop() { queue_.Stop(); }

  // What one resource makes of its pods. `pods` are all those of its namespace.
  void Set(const std::string& resource, Gates gates, const Pods& pods);
  // The pod, or the resources that select it, have changed.
  void Check(const Pod& pod);
  size_t depth() const { return queue_.depth(); }

 private:
  std::optional<Verdict> Combine(const Pod& pod) const;
  absl::Status Write(const std::string& key);

  kube::ApiClient& api_;
  Cache<Pod>& pods_;
  const Cache<Resource>& resources_;
  Interrupt& stop_;
  mutable absl::Mutex mutex_;
  std::map<std::string, Gates> gates_ ABSL_GUARDED_BY(mutex_);  // By resource.
  WorkQueue queue_;
};

}  // namespace weightsync
