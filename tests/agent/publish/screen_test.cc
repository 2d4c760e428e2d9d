#include "agent/publish/screen.h"

#include "tests/agent/nodes.h"

namespace weightsync::publish {
namespace {

class ScreenTest : public NodesTest {
 protected:
  static constexpr uint16_t kInfinity = 0x7f80;
  static constexpr uint16_t kNan = 0x7fc0;

  ScreenTest() { trainer_.plan.set_screening(pb::PublishPlan::SCREEN_NEW); }

  // With one element of a tensor set.
  absl::Status Publish(uint32_t tensor, size_t element, uint16_t value) {
    trainer_.rank.values[tensor][element] = value;
    RETURN_IF_ERROR(trainer_.Write(++version_).status());
    trainer_.Commit(version_);
    return absl::OkStatus();
  }

  uint64_t version_ = 0;
};

TEST_F(ScreenTest, OnlyATensorThatBeganWithAnInfinityMayHoldOthers) {
  ASSERT_OK(Publish(1, 5, kInfinity));
  ASSERT_OK(Publish(1, 6, kInfinity));
  const absl::Status refusal = Publish(2, 7, kInfinity);
  EXPECT_TRUE(Says(refusal, "w1002[7]") && Says(refusal, "had no infinity before")) << refusal;
}

TEST_F(ScreenTest, AParameterMayNotBeginWithANan) { EXPECT_TRUE(Says(Publish(1, 5, kNan), "it is a NaN")); }

TEST_F(ScreenTest, TheStrictestScreeningRefusesAnInfinityThatWasAdmittedBefore) {
  ASSERT_OK(Publish(1, 5, kInfinity));
  trainer_.plan.set_screening(pb::PublishPlan::SCREEN_ALL);
  EXPECT_TRUE(Says(Publish(0, 1, 1), "w1001[5]"));
}

TEST_F(ScreenTest, WithoutScreeningANanIsCommitted) {
  trainer_.plan.set_screening(pb::PublishPlan::SCREEN_NOTHING);
  ASSERT_OK(Publish(1, 5, kNan));
}

}  // namespace
}  // namespace weightsync::publish
