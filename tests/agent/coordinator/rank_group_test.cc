#include "agent/coordinator/rank_group.h"

#include "tests/agent/coordinator/group_double.h"

namespace weightsync::coordinator {
namespace {

class RankGroupTest : public testing::Test {
 protected:
  static constexpr std::chrono::seconds kTimeout{10};

  void Join(std::initializer_list<uint32_t> ranks) {
    for (const uint32_t rank : ranks) group_.Add(MemberAt(rank), 3);
  }
  void Call(std::initializer_list<uint32_t> ranks, pb::Call::Kind kind = pb::Call::PUBLISH) {
    for (const uint32_t rank : ranks) {
      group_.members().at(rank).call.emplace().set_kind(kind);
      group_.members().at(rank).called_at = now_;
    }
  }
  bool Gather() { return group_.Gather("publish", kTimeout, now_); }

  Time now_;
  PostDouble post_;
  RankGroup group_{"the trainer", pb::Call::PUBLISH, post_.post};
};

TEST_F(RankGroupTest, OneTimeoutAfterTheFirstCallItsCallersAreToldWhoWasAwaited) {
  Join({0, 1});
  Call({0});
  Call({1}, pb::Call::UPDATE);
  now_ += kTimeout - Duration(1);
  EXPECT_FALSE(Gather());
  EXPECT_TRUE(post_.sent.empty());
  now_ += Duration(1);
  EXPECT_FALSE(Gather());
  EXPECT_THAT(post_.TakeConnections(), testing::ElementsAre(0));
  EXPECT_THAT(group_.failure(),
              testing::StartsWith("rank 2 of the trainer did not join, and rank 1 (on node1) "
                                  "of the trainer did not call publish within"));
}

TEST_F(RankGroupTest, ARankThatLeavesFailsOnlyTheCallsThatCountedOnIt) {
  Join({0, 1, 2});
  Call({0, 1, 2});
  ASSERT_TRUE(Gather());
  group_.Remove(0, absl::UnavailableError("gone"));
  EXPECT_THAT(post_.TakeConnections(), testing::ElementsAre(1, 2));
  Join({0});
  Call({0});
  group_.Remove(1, absl::UnavailableError("gone"));
  EXPECT_TRUE(post_.sent.empty());
  EXPECT_TRUE(group_.InJointCall(group_.members().at(0)));
}

TEST_F(RankGroupTest, AnotherWorldSizeMakesEveryRankARival) {
  Join({0, 1});
  EXPECT_THAT(group_.Rivals(1, 3), testing::ElementsAre(&group_.members().at(1)));
  EXPECT_TRUE(group_.Rivals(2, 3).empty());
  EXPECT_EQ(group_.Rivals(2, 4).size(), 2);
}

TEST_F(RankGroupTest, NewWorkDropsTheAnswersToTheLast) {
  Join({0, 1, 2});
  for (auto& [rank, member] : group_.members()) member.done.emplace();
  ASSERT_TRUE(group_.all_done());
  group_.Tell(group_.members().at(1), {});
  EXPECT_EQ(group_.Unfinished(), "rank 1 (on node1) of the trainer did not finish");
}

}  // namespace
}  // namespace weightsync::coordinator
