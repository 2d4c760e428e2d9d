#pragma once

#include <map>
#include <string>
#include <thread>

#include "common/kube/api_client.h"
#include "common/queue.h"
#include "operator/reconcile/reconcile.h"

namespace weightsync {

// Writes Events in the background, at best effort, and at a limited rate for each resource and reason.
// Thread-safe.
class Recorder {
 public:
  Recorder(kube::ApiClient& api, std::string instance, Interrupt& stop);
  ~Recorder() { requests_.Close(); }

  void Record(const Meta& resource, const Event& event);
  // The resource is gone.
  void Forget(const std::string& key);

 private:
  bool Allowed(const std::string& key, const std::string& reason);

  const std::string instance_;
  absl::Mutex mutex_;
  // By resource and reason, when the allowance will be whole again.
  std::map<std::string, std::map<std::string, Time>> refilled_at_ ABSL_GUARDED_BY(mutex_);
  Queue<kube::Request> requests_;
  std::jthread thread_;
};

}  // namespace weightsync
