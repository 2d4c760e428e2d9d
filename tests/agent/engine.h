#pragma once

#include "agent/update/engine_updater.h"
#include "tests/agent/nodes.h"

namespace weightsync {

// An engine rank on the rollout node, which has its plan. The trainer has published version 1.
class EngineTest : public NodesTest {
 protected:
  static constexpr uint64_t kPlanKey = 9;

  EngineTest() {
    trainer_.Publish(1);
    EXPECT_TRUE(updater_.Replan(model_.engine_plan(), kPlanKey).ok());
    directive_.set_incarnation(kTestIncarnation);
    directive_.set_plan_key(kPlanKey);
    directive_.set_mode(pb::Round::WRITE);
    directive_.set_verify(true);
  }

  // One round, after the engine's own code has run.
  absl::StatusOr<pb::Applied> Update(uint64_t version) {
    engine_.verifier.Age();
    stats_ = {};
    directive_.set_version(version);
    return updater_.Run(round_);
  }
  bool Holds(uint64_t version) const {
    for (uint32_t i = 0; i < rank_.values.size(); ++i) {
      if (rank_.values[i] != model_.At(i, version)) return false;
    }
    return true;
  }
  audit::Inventory List() { return engine_.List(Spec(), audit::Purpose::kOffload, wait_).value(); }

  const Wait wait_ = LongWait();
  RankDouble rank_{model_, node_.account, /*writable=*/true};
  audit::Engine engine_{rank_.memory};
  publish::PieceServer server_{node_.account, node_.trainer_store};
  update::OffloadCache offloads_;
  const update::EngineServices services_{node_.parts, node_.trainer_store, server_, offloads_};
  update::EngineUpdater updater_{services_, engine_};
  pb::Round directive_;
  update::UpdateStats stats_;
  coordinator::Stopwatch stopwatch_;
  update::Round round_{directive_, 0, nullptr, wait_, stats_, stopwatch_};
};

}  // namespace weightsync
