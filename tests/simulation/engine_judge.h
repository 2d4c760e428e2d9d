#pragma once

#include <optional>

#include "tests/simulation/call_judge.h"
#include "tests/simulation/engine_double.h"

namespace weightsync::simulation {

// Acts as the user of one engine rank, and holds what that user sees to the invariants.
class EngineJudge {
 public:
  EngineJudge(CallJudge& calls, EngineDouble& engine, std::string replica)
      : calls_(calls),
        observed_(calls.observed()),
        engine_(engine),
        replica_(std::move(replica)),
        intact_(engine.weights()) {
    if (engine.target() == Target::kLoaderFills) observed_.loader_fills.insert(replica_);
  }

  // `faulted` says whether a fault has touched the rank's replica. It is read when the call has ended.
  void Update(uint64_t min_version, const bool& faulted);
  // If the offload succeeds, the engine discards its memory.
  void Offload();
  // Changes an element that is written in place, without telling the agent.
  void Damage();

 private:
  // The state in which an update began.
  struct Before {
    Weights weights;
    uint64_t version;
    size_t commits;
    bool offloaded;
    bool torn;
  };

  // Under LoRA with the target {}, the frozen tensor is neither checked nor sent.
  bool frozen_unchecked() const { return observed_.lora() && engine_.target() == Target::kEmpty; }

  void CheckLoaderInput() const;
  void CheckWeights(const pb::Report& report) const;
  void CheckProof(const pb::Report& report) const;
  void CheckNothingNeedlessWasSent(const pb::Report& report, const Before& before, bool faulted) const;
  void NoteCoverage(const pb::Report& report, const Before& before) const;

  CallJudge& calls_;
  Observations& observed_;
  EngineDouble& engine_;
  const std::string replica_;
  int connections_ = 0;  // The client's count, when it last took a version.
  // What the engine must hold after an update that reports no version, if that is known.
  std::optional<Weights> intact_;
};

}  // namespace weightsync::simulation
