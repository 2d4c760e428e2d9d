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

  Observations& observed() { return observed_; }
  Cluster& cluster() { return cluster_; }
  Job& trainer() { return *trainer_; }
  // When the trainer last changed its layout or its nodes, or may have.
  Time trainer_replaced() const { return trainer_replaced_; }
  bool ShortOfMemorySince(Time time) const { return memory_limit_ != 0 || last_shortage_ >= time; }
  const std::vector<Job*>& replicas() const { return replicas_; }

  // Tells each agent of the coordinator and the spec, after a delay of at most `spread`.
  void Configure(int coordinator, Duration spread);
  // In bytes on each node. Zero is no limit.
  void SetMemoryLimit(int64_t bytes);
  // Holds all of a node's memory for that long, in a grant to which its caches must yield.
  void TakeMemory(int node, Duration duration);
  // Draws another spec, in which only verifyEvery and lora.mode stay.
  void ChangeSpec(Duration spread);
  void AddReplica();
  void RemoveReplica(Job& replica);
  // Starts another job in the place of `job`, maybe of another shape. The old one is killed after `overlap`.
  void Replace(Job& job, Duration overlap);
  void KillJobs();

 private:
  Job::Shape RandomShape(std::string replica) const;
  Target RandomTarget() const;
  void NoteSpec();
  Job& Launch(Job::Shape shape);

  std::string spec_;  // Without its braces.
  Observations observed_;
  Cluster cluster_{3 + Dice().Below(3), observed_};
  const bool eager_ = Dice().OneIn(3);
  int64_t memory_limit_ = 0;
  Time last_shortage_;
  std::deque<Job> jobs_;
  Job* trainer_ = nullptr;
  Time trainer_replaced_;
  std::vector<Job*> replicas_;
  int replicas_made_ = 0;
};

}  // namespace weightsync::simulation
