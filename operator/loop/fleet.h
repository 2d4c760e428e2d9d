#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "operator/loop/agent_line.h"

namespace weightsync {

// All the agents, and what each resource wants of them. Thread-safe.
class Fleet {
 public:
  struct Options {
    Credentials credentials;
    uint64_t term;
    int port;
    Duration patience;
    // How long a coordinator may be silent before it is replaced.
    Duration failover;
    // What is seen of that sync has changed or, with no name, of any.
    std::function<void(const std::string& sync)> changed;
  };

  explicit Fleet(const Options& options);
  ~Fleet();

  // From one thread at a time. It fails if a line cannot start, and the next call tries that line again.
  absl::Status SetAgents(const Pods& agents);
  // With nothing, the sync is deleted.
  void Assign(const std::string& sync, std::optional<Assignment> assignment);
  // Every resource has been assigned. Before that, a configuration would delete the syncs of the others.
  void Start();

  Observed Observe(const Resource& resource) const;
  void Collect(Scrape& scrape) const;

 private:
  void Poke(const Assignment& assignment) ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const Options options_;
  std::atomic<uint64_t> generation_;
  const AgentLine::Options line_options_;
  mutable absl::Mutex mutex_;
  std::optional<Time> started_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Assignment> assignments_ ABSL_GUARDED_BY(mutex_);
  // By node. Null while its agent's pod has no address.
  std::map<std::string, std::unique_ptr<AgentLine>> lines_ ABSL_GUARDED_BY(mutex_);
  // When the agents that were lately replaced or removed last answered, by node.
  std::map<std::string, Time> departed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync
