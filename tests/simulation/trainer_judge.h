#pragma once

#include "tests/simulation/call_judge.h"
#include "tests/simulation/trainer_double.h"

namespace weightsync::simulation {

// Acts as the user of one trainer rank, and holds what that user sees to the invariants.
class TrainerJudge {
 public:
  TrainerJudge(CallJudge& calls, TrainerDouble& trainer) : calls_(calls), trainer_(trainer) {}

  void Train(int64_t step);
  void Publish(int64_t step);
  void Wait();
  void Serve(Duration duration);

 private:
  CallJudge& calls_;
  TrainerDouble& trainer_;
};

}  // namespace weightsync::simulation
