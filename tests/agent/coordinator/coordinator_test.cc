#include "tests/agent/coordinator/coordinator_fixture.h"

namespace weightsync::coordinator {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// Members 1 and 2 are the trainer, on connection 1. Members 3 and 4 are a replica, on connection 2.
class CoordinatorTest : public CoordinatorFixture {
 protected:
  CoordinatorTest() {
    Attach(1);
    Attach(2);
    for (uint64_t member : {1, 2, 3, 4}) Join(member, member <= 2, (member - 1) % 2);
  }

  void Join(uint64_t member, bool trainer, uint32_t rank, bool resumed = false,
            const std::string& strategy = "") {
    pb::Join join;
    join.set_resumed(resumed);
    join.set_strategy(strategy);
    CoordinatorFixture::Join(member, trainer ? Place{1, "", rank, 2} : Place{2, "r", rank, 2}, join);
  }

  const Replica& replica() { return coordinator_->replicas().begin()->second; }
};

TEST_F(CoordinatorTest, CommitsOnlyWhenEveryRankHasFinished) {
  Call({1}, pb::Call::PUBLISH);
  EXPECT_FALSE(last_[1].has_fill());
  Call({2}, pb::Call::PUBLISH);
  Done({1});
  EXPECT_EQ(committed(), 0);
  Done({2});
  EXPECT_EQ(committed(), 1);
  EXPECT_EQ(last_[1].outcome().version(), 1);
}

TEST_F(CoordinatorTest, ASupersededRanksLateDoneCommitsNothingAndItCannotComeBack) {
  Call({1, 2}, pb::Call::PUBLISH);
  Done({1});
  Join(5, true, 1);
  EXPECT_EQ(last_[2].evict().kind(), pb::Failure::SUPERSEDED);
  EXPECT_THAT(FailureOf(1), HasSubstr("rank 1 of the trainer was superseded"));
  Done({2});
  EXPECT_EQ(committed(), 0);

  Join(6, true, 1, /*resumed=*/true);
  EXPECT_EQ(last_[6].evict().kind(), pb::Failure::SUPERSEDED);
  Call({1, 5}, pb::Call::PUBLISH);
  Done({1, 5});
  EXPECT_EQ(committed(), 2);
}

TEST_F(CoordinatorTest, AJoinSupersedesOnlyRanksThatItsClientIsKnownToHaveOutlived) {
  const Place place{1, "", 1, 2};
  SendJoin(5, place);
  ASSERT_TRUE(last_[5].has_challenge());
  EXPECT_FALSE(last_[2].has_evict());
  const uint64_t outlived = last_[5].challenge().admissions();

  // Its answer is slow, and another process takes the place meanwhile.
  Join(6, true, 1);
  EXPECT_TRUE(last_[2].has_evict());
  SendJoin(5, place, {}, outlived);
  EXPECT_FALSE(last_[6].has_evict());
  ASSERT_GT(last_[5].challenge().admissions(), outlived);

  SendJoin(5, place, {}, last_[5].challenge().admissions());
  EXPECT_TRUE(last_[6].has_evict());
  EXPECT_TRUE(last_[5].has_outcome());
}

TEST_F(CoordinatorTest, AnAnswerToAnEarlierCallIsIgnored) {
  Publish();
  Call({1, 2}, pb::Call::PUBLISH);
  --sequences_[2];
  Done({1, 2});
  EXPECT_EQ(committed(), 1);
}

TEST_F(CoordinatorTest, VersionsStartAboveAnyThatANodeHasSeen) {
  Attach(3, 41);
  Publish();
  EXPECT_EQ(committed(), 42);
}

TEST_F(CoordinatorTest, RefusesATrainerThatIsNotWhatTheSpecDeclares) {
  coordinator_->SetSpec({.strategy = "fsdp2"});
  Join(5, true, 0, false, "ddp");
  EXPECT_THAT(last_[5].evict().message(), HasSubstr("spec.trainer.strategy is fsdp2"));
  EXPECT_FALSE(last_[1].has_evict());
}

TEST_F(CoordinatorTest, ARoundSucceedsOnNoRankUntilAllHaveVerifiedAndFinished) {
  Publish();
  Call({3, 4}, pb::Call::UPDATE);
  EXPECT_EQ(last_[3].round().mode(), pb::Round::WRITE);
  EXPECT_THAT(last_[0].retain().pinned(), testing::ElementsAre(1));
  plans_[3] = last_[3].round().plan_key();
  Done({3});
  EXPECT_TRUE(last_[3].has_round());
  Done({4});
  Done({3});
  EXPECT_TRUE(last_[3].has_finish());
  EXPECT_FALSE(replica().ready());
  Done({4});
  EXPECT_EQ(last_[3].outcome().version(), 1);
  EXPECT_TRUE(replica().ready());

  Publish();
  EXPECT_EQ(last_[0].retain().floor(), 1);
  Call({3, 4}, pb::Call::UPDATE);
  EXPECT_FALSE(last_[3].round().has_plan());
  EXPECT_TRUE(last_[4].round().has_plan());  // It has not said that it got the first.
  EXPECT_FALSE(replica().ready());
}

TEST_F(CoordinatorTest, AllRanksMoveOnTogetherWhenOneFindsNoSource) {
  Publish();
  Call({3, 4}, pb::Call::UPDATE);
  Done({3});
  Done({4}, Missing("w[2:4]"));
  EXPECT_EQ(last_[3].round().version(), 1);
  Publish();
  EXPECT_EQ(last_[3].round().version(), 2);
  EXPECT_EQ(last_[4].round().version(), 2);
}

// The replica is so slow that each version is gone by the time that it has been read.
class SlowReplicaTest : public CoordinatorTest {
 protected:
  SlowReplicaTest() {
    Publish();
    Call({3, 4}, pb::Call::UPDATE);
  }

  void LoseVersion(const pb::Done& answer = Missing("a piece")) {
    const uint64_t next = committed() + 1;
    Publish();
    ASSERT_EQ(committed(), next) << "the trainer waited too soon.";
    Done({3, 4}, answer);
    ASSERT_EQ(last_[3].round().version(), next);
  }

  bool PublishWaits() {
    Call({1, 2}, pb::Call::PUBLISH);
    return !last_[1].has_fill();
  }
};

TEST_F(SlowReplicaTest, FinishesTheThirdVersionThatItTriesWhilePublishWaits) {
  LoseVersion();
  LoseVersion();
  ASSERT_TRUE(PublishWaits());
  EXPECT_THAT(Observe().publish_awaits(), HasSubstr("lets a replica finish a version"));
  Done({3, 4});
  EXPECT_EQ(last_[1].fill().version(), 4);  // The engine's after_update holds nothing up.
  Done({3, 4});
  EXPECT_EQ(last_[3].outcome().version(), 3);
}

TEST_F(SlowReplicaTest, IsWaitedForAfterOneLossIfMemoryWasTheCause) {
  pb::Done answer = Missing("a piece");
  answer.mutable_applied()->mutable_missing()->set_refusal("no room");
  LoseVersion(answer);
  EXPECT_TRUE(PublishWaits());
}

TEST_F(SlowReplicaTest, IsNotWaitedForWhileItNeedsAnotherVersion) {
  LoseVersion();
  LoseVersion();
  ASSERT_TRUE(PublishWaits());
  Done({3, 4}, Missing("a piece"));
  EXPECT_TRUE(last_[1].has_fill());
}

TEST_F(SlowReplicaTest, IsNotWaitedForInItsNextUpdate) {
  LoseVersion();
  LoseVersion();
  for (int stage = 0; stage < 2; ++stage) Done({3, 4});
  Publish();
  Call({3, 4}, pb::Call::UPDATE);
  ASSERT_EQ(last_[3].round().version(), 4);
  EXPECT_FALSE(PublishWaits());
}

TEST_F(SlowReplicaTest, HoldsPublishUpForOneTimeoutAtMostAndDoesNotFailIt) {
  LoseVersion();
  LoseVersion();
  ASSERT_TRUE(PublishWaits());
  coordinator_->Advance(now_ += 5min - 1s);
  EXPECT_FALSE(last_[1].has_fill());
  coordinator_->Advance(now_ += 1s);
  Done({1, 2});
  EXPECT_EQ(last_[1].outcome().version(), 4);
}

TEST_F(SlowReplicaTest, FailsWithTheRefusalOfMemoryThatCausedIt) {
  pb::Done answer = Missing("a piece");
  answer.mutable_applied()->mutable_missing()->set_refusal("no room");
  Done({3, 4}, answer);
  coordinator_->Advance(now_ += 5min);
  EXPECT_THAT(FailureOf(3), HasSubstr("short of memory: no room"));
}

TEST_F(CoordinatorTest, ASilentRankIsNamedAtTheDeadline) {
  Publish();
  Call({3, 4}, pb::Call::UPDATE);
  Done({3});
  Call({1, 2}, pb::Call::PUBLISH);
  Done({2});
  coordinator_->Advance(now_ + 5min);
  EXPECT_EQ(FailureOf(3), "");
  coordinator_->Advance(now_ + 5min + 1s);
  EXPECT_THAT(FailureOf(3), HasSubstr("rank 1 (on node2) of replica \"default/r\" did not finish"));
  EXPECT_THAT(FailureOf(2), HasSubstr("rank 0 (on node1) of the trainer did not finish"));
  EXPECT_EQ(committed(), 1);
}

TEST_F(CoordinatorTest, ALostNodeCostsTheTrainerNothingAndADesertedSyncIsReleased) {
  Publish();
  coordinator_->Detach(2, now_);
  Publish();
  EXPECT_EQ(committed(), 2);
  Attach(3);
  coordinator_->Detach(1, now_);
  coordinator_->Advance(now_ + 4min);
  EXPECT_EQ(committed(), 2);
  coordinator_->Advance(now_ + 5min);
  EXPECT_EQ(committed(), 0);
  EXPECT_EQ(coordinator_->PlanBytes(), 0);
}

TEST_F(CoordinatorTest, TheTimeThatASyncIsDesertedBeginsWhenItsLastMemberLeaves) {
  Publish();
  Attach(3);
  coordinator_->Detach(1, now_);
  now_ += 1h;  // The coordinator is frozen.
  coordinator_->Detach(2, now_);
  EXPECT_EQ(committed(), 1);
  coordinator_->Advance(now_ + 5min);
  EXPECT_EQ(committed(), 0);
}

TEST_F(CoordinatorTest, ANodesOtherConnectionIsGivenUpAndNoLongerHeard) {
  EXPECT_EQ(coordinator_->Attach(3, HelloOf(3), now_), std::nullopt);
  EXPECT_EQ(coordinator_->Attach(4, HelloOf(2), now_), 2);
  EXPECT_THAT(coordinator_->replicas(), testing::IsEmpty());
  for (uint32_t rank : {0, 1}) CoordinatorFixture::Join(3 + rank, {4, "r", rank, 2});

  Join(3, false, 0);
  coordinator_->Detach(2, now_);
  connections_[3] = 4;
  Publish();
  Call({3, 4}, pb::Call::UPDATE);
  EXPECT_EQ(last_[3].round().version(), 1);
}

TEST_F(CoordinatorTest, WithoutStepsRanksMustHaveMadeEquallyManyCalls) {
  ++sequences_[2];
  Publish();
  EXPECT_THAT(FailureOf(1), HasSubstr("rank 0 has made 1 call to publish and rank 1 has made 2"));
  EXPECT_EQ(committed(), 0);
  Publish();
  EXPECT_EQ(committed(), 1);
}

TEST_F(CoordinatorTest, VerlImpliesFsdp2) {
  coordinator_->SetSpec({.backend = Spec::Backend::kVerl});
  Join(5, true, 0, false, "ddp");
  EXPECT_THAT(last_[5].evict().message(), HasSubstr("verl is supported with FSDP2 only"));
}

TEST_F(CoordinatorTest, ASpecThatChangesInsideARoundWaitsForTheNext) {
  Publish();
  Call({3, 4}, pb::Call::UPDATE);
  coordinator_->SetSpec({.verify_every = 0, .on_failure = Spec::OnFailure::kHalt});
  Done({3, 4}, Missing("a piece"));
  Publish();
  EXPECT_EQ(std::tuple(last_[3].round().version(), last_[3].round().verify(), last_[3].round().halt()),
            std::tuple(2, true, false));
  for (int stage = 0; stage < 2; ++stage) Done({3, 4});
  Call({3, 4}, pb::Call::UPDATE);
  EXPECT_EQ(std::tuple(last_[4].round().verify(), last_[4].round().halt()), std::tuple(false, true));
}

TEST_F(CoordinatorTest, AReplicaIsStaleFromTheFirstVersionThatItMissedUntilItTakesOne) {
  const auto stale = [&] { return Observe().replicas(0).stale(); };
  Publish();
  now_ += 9s;
  Publish();
  EXPECT_FALSE(stale());
  now_ += 1s;
  EXPECT_TRUE(stale());
  Call({3, 4}, pb::Call::UPDATE);
  EXPECT_FALSE(stale());
  for (int stage = 0; stage < 2; ++stage) Done({3, 4});
  now_ += 1h;
  EXPECT_FALSE(stale());
}

TEST_F(CoordinatorTest, AnEngineThatPollsChangesNothingThatIsObserved) {
  Publish();
  Call({3, 4}, pb::Call::UPDATE);
  for (int stage = 0; stage < 2; ++stage) Done({3, 4});
  const pb::Roster before = Observe();
  EXPECT_EQ(before.last_check().version(), 1);
  now_ += 1min;
  Call({3, 4}, pb::Call::UPDATE);
  Done({3, 4});
  EXPECT_EQ(last_[3].outcome().version(), 1);
  EXPECT_EQ(Observe().DebugString(), before.DebugString());
}

}  // namespace
}  // namespace weightsync::coordinator
