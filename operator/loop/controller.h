#pragma once

#include <atomic>
#include <string>
#include <thread>

#include "operator/loop/cache.h"
#include "operator/loop/fleet.h"
#include "operator/loop/gatekeeper.h"
#include "operator/loop/provisioner.h"
#include "operator/loop/recorder.h"
#include "operator/loop/reflector.h"
#include "operator/loop/work_queue.h"

namespace weightsync {

// All that a leader does, for one term: it feeds Reconcile, and carries its decisions out.
class Controller {
 public:
  struct Options {
    // Of the agents' pods.
    std::string name_space;
    Selector agent_selector;
    int agent_port;
    std::string identity;
    Duration lease;
    Credentials credentials;
    Provisioner::Options claims;
  };

  Controller(kube::ApiClient& api, Counters& counters, Options options, uint64_t term);
  ~Controller();

  // Whether it has seen every resource and pod.
  bool ready() const { return ready_; }
  void Collect(Scrape& scrape) const;

 private:
  void Begin();
  bool IsAgent(const Pod& pod) const;
  void OnPod(const Pod* before, const Pod* after);
  void OnResource(const Resource* before, const Resource* after);
  void OnObserved(const std::string& sync);
  void OnClaim(const std::string& name_space);
  Observed Observe(const Resource& resource) const;
  absl::Status Handle(const std::string& key);
  absl::Status WriteStatus(const std::shared_ptr<const Resource>& resource, const kube::Json& status);

  kube::ApiClient& api_;
  Counters& counters_;
  const Options options_;
  Interrupt stop_;
  std::atomic<bool> ready_ = false;
  // A member's threads use only the members above it, but for the queues', which are stopped first.
  WorkQueue queue_;
  Cache<Pod> pods_;
  Cache<Resource> resources_;
  Recorder recorder_;
  Gatekeeper gatekeeper_;
  Fleet fleet_;
  Provisioner provisioner_;
  Reflector pod_reflector_;
  Reflector resource_reflector_;
  std::jthread starter_;
};

}  // namespace weightsync
