#pragma once

#include <deque>
#include <string>
#include <vector>

#include "tests/simulation/worker.h"

namespace weightsync::simulation {

// The ranks of the trainer or of a replica, and the loop that they run. They keep in step, as collectives
// would make them, and one that has ended is replaced before the next call.
class Job {
 public:
  struct Shape {
    std::string replica;  // Empty for the trainer.
    Sharding::Cut cut;
    std::vector<int> nodes;  // By rank.
    Target target = Target::kInPlace;
    // The trainer's first step. Engines begin with step 0, or with weights of their own.
    int64_t step = 0;
    // A replica that waits inside update for each next version, so that it can be read live from the trainer.
    bool eager = false;
  };

  Job(Cluster& cluster, Shape shape, std::string name);

  const Shape& shape() const { return shape_; }
  bool trainer() const { return shape_.replica.empty(); }
  bool ended() const { return ended_; }
  bool busy() const;
  const std::vector<Worker*>& workers() const { return workers_; }
  int64_t step() const { return step_; }
  // The version that all its ranks have from calls that began at `since` or later, or zero.
  uint64_t VersionSince(Time since) const;

  // A fault has touched the job, so its calls may fail.
  void MarkFaulted() { faulted_ = true; }
  // While it is paused, a trainer makes no call.
  void set_paused(bool paused) { paused_ = paused; }
  // In the next call, one trainer rank is a step ahead, or one engine rank has a wrong element.
  void MakeOneRankDiverge() { diverge_ = true; }
  // Another job takes its place. This one goes on until it is killed, and its ranks are no longer replaced.
  void Retire() { retired_ = true; }
  void Kill();

 private:
  // One turn of the trainer's loop, and one of a replica's.
  void Train();
  void Generate();
  void StartMissingRanks();
  void OnEveryRank(const Worker::Task& task);
  // The rank that is to diverge in this call, or -1.
  int TakeDivergingRank();
  void Idle(Duration duration);

  Cluster& cluster_;
  const Shape shape_;
  const std::string name_;
  int64_t step_ = shape_.step;
  Time last_update_;
  bool faulted_ = false;
  bool paused_ = false;
  bool diverge_ = false;
  bool retired_ = false;
  bool ended_ = false;
  std::deque<Worker> all_workers_;  // Those that have ended too.
  std::vector<Worker*> workers_;    // By rank.
  Signal changed_;
};

}  // namespace weightsync::simulation
