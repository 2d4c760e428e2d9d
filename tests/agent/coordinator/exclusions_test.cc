#include "agent/coordinator/exclusions.h"

#include "tests/agent/coordinator/group_double.h"

namespace weightsync::coordinator {
namespace {

class ExclusionsTest : public testing::Test {
 protected:
  PostDouble post_;
  const std::vector<TestShard> shards_ = {{"v.0", {4}}, {"v.1", {4}}, {"v.2", {4}}, {"v.3", {4}}, {"w", {4}}};
  RankGroup group_ = GroupOf({shards_, shards_}, post_.post);
  Exclusions exclusions_;
};

TEST_F(ExclusionsTest, CountsEachTensorOnceHoweverManyRanksHoldIt) {
  const std::vector<pb::Matches> matches = exclusions_.Match({"v.*", "typo"}, {&group_});
  ASSERT_EQ(matches.size(), 2);
  EXPECT_EQ(matches[0].tensors(), 4);
  EXPECT_THAT(matches[0].examples(), testing::ElementsAre("v.0", "v.1", "v.2"));
  EXPECT_TRUE(matches[1].known() && matches[1].tensors() == 0);
}

TEST_F(ExclusionsTest, WhileRanksAreMissingTheLastAnswerStandsForTheSameGlobs) {
  exclusions_.Match({"w"}, {&group_});
  group_.Remove(1, absl::UnavailableError("gone"));
  EXPECT_EQ(exclusions_.Match({"w"}, {&group_}).at(0).tensors(), 1);
  EXPECT_FALSE(exclusions_.Match({"v.*"}, {&group_}).at(0).known());
}

}  // namespace
}  // namespace weightsync::coordinator
