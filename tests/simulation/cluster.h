#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "agent/server/syncs.h"
#include "tests/simulation/coordinator_judge.h"
#include "tests/simulation/socket_double.h"
#include "tests/simulation/transport_double.h"

namespace weightsync::simulation {

// One run of an agent, from its start until it is killed. It is the product's code, apart from the listeners.
class Agent {
 public:
  // `saved` is what it finds on its disk.
  Agent(Cluster& cluster, int node, const pb::Configuration& configuration, uint64_t saved);
  ~Agent();

  int node() const { return node_; }
  Process& process() const { return process_; }
  Time started() const { return started_; }
  bool killed() const { return process_.killed; }
  server::Syncs& syncs();
  memory::Ledger& ledger() { return ledger_; }
  // What it has saved of the sync's versions.
  uint64_t highest() const { return highest_; }
  const pb::CommitRecord& commit_seen() const { return commit_seen_; }
  void set_commit_seen(const pb::CommitRecord& record) { commit_seen_ = record; }
  CoordinatorJudge& JudgeOf(const std::shared_ptr<server::CoordinatorHost>& coordinator);

  // Runs `work` on one of the agent's threads.
  void Spawn(std::function<void()> work);
  void Configure(const pb::Configuration& configuration);
  std::shared_ptr<SocketDouble> Accept();
  // From now on nothing that it does is seen outside. It then shuts down, so that its threads end.
  void Kill();

 private:
  struct Parts;

  Cluster& cluster_;
  const int node_;
  Process& process_;
  const Time started_ = Now();
  uint64_t highest_;
  pb::CommitRecord commit_seen_;
  memory::Ledger ledger_;
  std::unique_ptr<Parts> parts_;
  std::vector<std::weak_ptr<SocketDouble>> sockets_;
  std::map<std::weak_ptr<server::CoordinatorHost>, CoordinatorJudge, std::owner_less<>> judges_;
  int spawned_ = 0;
  Signal changed_;
};

// The nodes, their agents and the network between them.
class Cluster {
 public:
  Cluster(int nodes, Observations& observed);

  static std::string AddressOf(int node);
  static int NodeAt(const std::string& address);

  int nodes() const { return static_cast<int>(running_.size()); }
  int coordinator() const { return coordinator_; }
  NetworkDouble& network() { return network_; }
  Observations& observed() { return observed_; }
  // Null while it is down.
  Agent* agent(int node) const { return running_.at(node); }

  // Each agent is told after its own delay, of at most `spread`.
  void Configure(const std::string& spec, int coordinator, Duration spread);
  // Unless it is running. It finds its saved state if it has kept its `disk`.
  void Start(int node, bool disk);
  void Kill(int node);
  // Gives `visit` the node's agent, on a thread of that agent's, or null.
  void Visit(int node, Time when, std::function<void(Agent*)> visit);

 private:
  Observations& observed_;
  Process& process_ = Scheduler::current()->AddProcess("network");
  NetworkDouble network_;
  int coordinator_ = 0;
  uint64_t generation_ = 0;
  std::vector<pb::Configuration> configurations_;
  std::vector<uint64_t> saved_;
  std::deque<Agent> agents_;
  std::vector<Agent*> running_;
};

}  // namespace weightsync::simulation
