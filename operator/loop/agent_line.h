#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "common/credentials.h"
#include "common/interrupt.h"
#include "operator/reconcile/reconcile.h"

namespace weightsync {

// Keeps one agent configured and observed. It has a thread of its own, so that a dead agent delays no other.
class AgentLine {
 public:
  struct Options {
    Credentials credentials;
    // Gives each configuration its generation. They rise through a term and from one term to the next, so
    // that agents refuse what an earlier leader still sends.
    std::function<uint64_t()> next_generation;
    // How long an agent may fail before that is a problem.
    Duration patience;
    // What the agent on a node is to do, given its last answer. Nothing while that is not yet known.
    std::function<std::optional<pb::Configuration>(const std::string& node, const pb::Observation&)> wanted;
    // What is seen of that sync has changed or, with no name, whether the node's agent answers.
    std::function<void(const std::string& sync)> changed;
  };

  // `options` outlives it, and its functions are called without a lock.
  AgentLine(const Options& options, std::string node, std::string address);
  ~AgentLine() { Close(); }

  // Starts its thread.
  absl::Status Start();
  // Returns at once; the destructor waits for the thread.
  void Close();
  // What it is to do may have changed.
  void Poke();

  const std::string& address() const { return address_; }
  AgentSight Sight(const std::string& sync) const;
  std::optional<Time> last_heard() const;

 private:
  void Run();
  void Succeeded(pb::Observation observation);
  void Failed(const absl::Status& status);

  const Options& options_;
  const std::string node_;
  const std::string address_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const pb::Observation> seen_ ABSL_GUARDED_BY(mutex_);
  std::optional<Time> last_heard_ ABSL_GUARDED_BY(mutex_);
  std::optional<Time> failing_since_ ABSL_GUARDED_BY(mutex_);
  std::string problem_ ABSL_GUARDED_BY(mutex_);
  std::string last_failure_;
  int repeats_ = 0;
  bool poked_ ABSL_GUARDED_BY(mutex_) = false;
  Interrupt closed_;
  std::jthread thread_;
};

}  // namespace weightsync
