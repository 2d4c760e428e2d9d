#include "agent/update/engine_updater.h"

#include "tests/agent/engine.h"

namespace weightsync::update {
namespace {

class EngineUpdaterTest : public EngineTest {
 protected:
  static constexpr int64_t kPieceBytes = int64_t{2} * 4096;

  void Take(uint64_t version) {
    const absl::StatusOr<pb::Applied> applied = Update(version);
    ASSERT_OK(applied.status());
    EXPECT_TRUE(!applied->has_missing() && Holds(version));
    round_.held = version;
  }
};

TEST_F(EngineUpdaterTest, WhatIsSentFollowsFromWhatIsHeld) {
  rank_.Set(2, model_.At(2, 1));
  Take(1);
  EXPECT_EQ(stats_.whole_bytes, 3 * kPieceBytes);
  trainer_.Publish(2);
  Take(2);
  EXPECT_TRUE(stats_.whole_bytes == 0 && stats_.delta_bytes == 4 * kPieceBytes);
  Take(2);
  EXPECT_EQ(stats_.wire_bytes, 0);
  EXPECT_EQ(egress_.frames, 3 + 4);
}

TEST_F(EngineUpdaterTest, APieceThatTheEngineDamagedIsFoundAfterItsPatchAndSentAgain) {
  Take(1);
  rank_.values[1][100] = 5;
  trainer_.Publish(2);
  Take(2);
  EXPECT_EQ(stats_.repaired, 1);
  EXPECT_EQ(stats_.first_repaired.value_or(""), "w1001[0:4096]");
}

TEST_F(EngineUpdaterTest, UnderHaltItIsNamedAndLeft) {
  Take(1);
  rank_.values[1][100] = 5;
  directive_.set_halt(true);
  const absl::Status failure = Update(1).status();
  EXPECT_TRUE(absl::IsDataLoss(failure) && Says(failure, "w1001")) << failure;
  EXPECT_EQ(rank_.values[1][100], 5);
}

TEST_F(EngineUpdaterTest, ACheckFindsDamageAndWritesNothing) {
  Take(1);
  directive_.set_mode(pb::Round::CHECK);
  EXPECT_FALSE(Update(1).value().has_dirty());
  rank_.values[1][100] = 5;
  EXPECT_TRUE(Update(1).value().has_dirty());
  EXPECT_EQ(rank_.values[1][100], 5);
}

TEST_F(EngineUpdaterTest, AResendWritesWhatIsHeldAlready) {
  Take(1);
  directive_.set_mode(pb::Round::RESEND);
  Take(1);
  EXPECT_EQ(stats_.whole_bytes, 4 * kPieceBytes);
}

TEST_F(EngineUpdaterTest, NothingIsWrittenUnderAnotherPlanOrForAVersionThatNoNodeHas) {
  EXPECT_TRUE(Update(7).value().has_missing());
  directive_.set_plan_key(kPlanKey + 1);
  EXPECT_TRUE(Says(Update(1).status(), "was not sent its plan"));
  EXPECT_TRUE(Holds(0));
}

}  // namespace
}  // namespace weightsync::update
