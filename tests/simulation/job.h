#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "tests/simulation/call_judge.h"

namespace weightsync::simulation {

// One process of a job.
class Worker {
 public:
  using Order = std::function<void(Worker&)>;

  // `finished` is notified whenever it becomes idle.
  Worker(Cluster& cluster, int node, const std::string& name, const std::string& replica, Sharding sharding,
         const Weights& load, Signal& finished);

  Process& process() const { return process_; }
  ClientDouble& client() { return client_; }
  CallJudge& judge() { return judge_; }
  const CallJudge& judge() const { return judge_; }
  bool ended() const { return client_.ended(); }
  bool busy() const { return order_ != nullptr && !ended(); }

  void Give(Order order);
  void Kill();

 private:
  void Run();

  Process& process_;
  ClientDouble client_;
  CallJudge judge_;
  Order order_;
  Signal ordered_;
  Signal& finished_;
};

// The ranks of the trainer or of a replica, and the loop that they run. They keep in step, as collectives
// would make them, and one that has ended is replaced before the next call.
class Job {
 public:
  struct Shape {
    std::string replica;  // Empty for the trainer.
    Sharding::Cut cut;
    std::vector<int> nodes;  // By rank.
    // The trainer's first step. Engines begin with step 0, or with weights of their own.
    int64_t step = 0;
    // A replica that waits inside update for each next version, so that versions can stream to it.
    bool eager = false;
  };

  Job(Cluster& cluster, Shape shape, std::string name);

  const Shape& shape() const { return shape_; }
  bool trainer() const { return shape_.replica.empty(); }
  bool ended() const { return ended_; }
  bool busy() const;
  const std::vector<Worker*>& workers() const { return workers_; }
  int64_t step() const { return step_; }
  // What all its ranks have from calls that began at `since` or later, or zero.
  uint64_t VersionSince(Time since) const;

  // A fault has touched it.
  void Touch() { spared_ = false; }
  // While it is held, a trainer makes no call.
  void set_held(bool held) { held_ = held; }
  // In the next call, one trainer rank is a step ahead, or one engine rank has a wrong element.
  void Disturb() { disturbed_ = true; }
  // Another job takes its place, and it goes on for as long as it is let.
  void Retire() { retired_ = true; }
  void Kill();

 private:
  void Train();
  void Generate();
  void Staff();
  void OnEveryRank(const Worker::Order& order);
  void Rest(Duration duration);

  Cluster& cluster_;
  const Shape shape_;
  const std::string name_;
  int64_t step_ = shape_.step;
  Time last_update_;
  bool spared_ = true;
  bool held_ = false;
  bool disturbed_ = false;
  bool retired_ = false;
  bool ended_ = false;
  std::deque<Worker> hired_;
  std::vector<Worker*> workers_;
  Signal changed_;
};

}  // namespace weightsync::simulation
