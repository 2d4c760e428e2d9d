#pragma once

#include <deque>
#include <string>
#include <vector>

#include "tests/simulation/job.h"

namespace weightsync::simulation {

// One sync under a random spec: its nodes, its trainer and its replicas.
class World {
 public:
  World();

  Chronicle& chronicle() { return chronicle_; }
  Cluster& cluster() { return cluster_; }
  Job& trainer() { return *trainer_; }
  // When the trainer last changed its layout or its nodes, or may have.
  Time trainer_replaced() const { return trainer_replaced_; }
  const std::vector<Job*>& replicas() const { return replicas_; }

  // `memory_limit` is in bytes, and zero is none.
  void Configure(int coordinator, int64_t memory_limit, Duration spread);
  // Another spec, in which only verifyEvery stays.
  void Respecify(Duration spread);
  int64_t memory_limit() const { return memory_limit_; }
  void AddReplica();
  void RemoveReplica(Job& replica);
  // Starts another job in its place, maybe of another shape. The old one is killed after `overlap`.
  void Replace(Job& job, Duration overlap);
  void KillJobs();

 private:
  Job::Shape RandomShape(std::string replica) const;
  Job& Launch(Job::Shape shape);

  Chronicle chronicle_{Dice().Next()};
  Cluster cluster_{3 + Dice().Below(3), chronicle_};
  std::string spec_;  // Without its braces.
  const bool eager_ = Dice().OneIn(3);
  int64_t memory_limit_ = 0;
  std::deque<Job> jobs_;
  Job* trainer_ = nullptr;
  Time trainer_replaced_;
  std::vector<Job*> replicas_;
  int replicas_made_ = 0;
};

}  // namespace weightsync::simulation
