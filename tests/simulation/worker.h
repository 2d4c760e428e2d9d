#pragma once

#include <functional>
#include <memory>
#include <string>

#include "tests/simulation/cluster.h"
#include "tests/simulation/engine_judge.h"
#include "tests/simulation/trainer_judge.h"

namespace weightsync::simulation {

// The process of one rank. It runs the tasks that its job gives it, and keeps its client joined between them.
class Worker {
 public:
  using Task = std::function<void(Worker&)>;
  struct Options {
    std::string name;
    int node;
    std::string replica;  // Empty for a trainer.
    Sharding sharding;
    Target target;  // Of an engine.
    Weights weights;
  };

  // `finished` is notified whenever the worker becomes idle.
  Worker(Cluster& cluster, const Options& options, Signal& finished);

  Process& process() const { return process_; }
  int rank() const { return rank_; }
  const CallJudge& calls() const { return calls_; }
  // A worker has either the first, or the other two.
  TrainerJudge& trainer_judge() { return *trainer_judge_; }
  EngineJudge& engine_judge() { return *engine_judge_; }
  EngineDouble& engine() { return *engine_; }
  bool ended() const { return client_.ended(); }
  bool busy() const { return task_ != nullptr && !ended(); }

  void Start(Task task);
  void Kill();

 private:
  RoleDouble& MakeRole(const Options& options);
  ClientDouble::Host HostOn(Cluster& cluster, int node);
  void Run();

  Process& process_;
  const int rank_;
  const Process* agent_process_ = &process_;  // Of the last connection, once there has been one.
  std::unique_ptr<TrainerDouble> trainer_;
  std::unique_ptr<EngineDouble> engine_;
  ClientDouble client_;
  CallJudge calls_;
  std::unique_ptr<TrainerJudge> trainer_judge_;
  std::unique_ptr<EngineJudge> engine_judge_;
  Task task_;
  Signal started_;
  Signal& finished_;
};

}  // namespace weightsync::simulation
