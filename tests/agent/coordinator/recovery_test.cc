#include "common/protocol.h"
#include "tests/agent/coordinator/coordinator_fixture.h"

namespace weightsync::coordinator {
namespace {

using namespace std::chrono_literals;

// The trainer's ranks, members 1 and 2, are on nodes 1 and 2, and a replica is on node 3. Their coordinator
// has committed versions 1 and 2, and another has taken its place.
class RecoveryTest : public CoordinatorFixture {
 protected:
  RecoveryTest() {
    for (ConnectionId connection : {1, 2, 3}) Attach(connection);
    JoinTrainer();
    JoinReplica();
    Publish();
    Publish();
    record_ = records_[3];
    Restart();
  }

  void JoinTrainer() {
    for (uint32_t rank : {0, 1}) Join(1 + rank, {1 + rank, "", rank, 2});
  }
  void JoinReplica() { Join(3, {3, "r"}); }

  // The node has version 2 from the coordinator of that incarnation.
  void AttachKeeper(ConnectionId connection, uint64_t incarnation = 1) {
    pb::NodeHello hello = HelloOf(connection);
    (*hello.mutable_opened())[2] = incarnation;
    coordinator_->Attach(connection, hello, now_);
  }
  void AttachWitness(ConnectionId connection, const pb::CommitRecord& record) {
    pb::NodeHello hello = HelloOf(connection);
    *hello.mutable_commit() = record;
    coordinator_->Attach(connection, hello, now_);
  }
  void AttachTrainer() {
    for (ConnectionId connection : {1, 2}) AttachKeeper(connection);
    JoinTrainer();
  }

  pb::CommitRecord record_;
};

TEST_F(RecoveryTest, ATrainerThatWasReplacedWhileAwayIsEvictedOnceANodeKnowsBetter) {
  pb::Join resumed;
  resumed.set_resumed(true);
  AttachWitness(3, record_);
  JoinReplica();
  Join(7, {3, "", 0, 1});
  Call({7}, pb::Call::PUBLISH);
  Done({7});
  const pb::CommitRecord newer = records_[3];
  ASSERT_THAT(newer.retired(), testing::UnorderedElementsAre(1, 2));

  Restart();
  AttachWitness(1, record_);
  Join(1, {1, "", 0, 2}, resumed);
  ASSERT_TRUE(last_[1].has_outcome());
  AttachWitness(3, newer);
  EXPECT_EQ(last_[1].evict().kind(), pb::Failure::SUPERSEDED);
  Join(2, {1, "", 1, 2}, resumed);
  EXPECT_EQ(last_[2].evict().kind(), pb::Failure::SUPERSEDED);
  Join(7, {3, "", 0, 1}, resumed);
  EXPECT_TRUE(last_[7].has_outcome());
}

TEST_F(RecoveryTest, ARankThatWasOnlyAwayComesBackBesideANewOne) {
  pb::Join resumed;
  resumed.set_resumed(true);
  AttachWitness(3, record_);
  Join(7, {3, "", 0, 2});
  Join(2, {3, "", 1, 2}, resumed);
  EXPECT_TRUE(last_[2].has_outcome());
}

TEST_F(RecoveryTest, TakesUpACommitThatOnlyOneNodeHasSeen) {
  AttachTrainer();
  EXPECT_EQ(committed(), 0);
  AttachWitness(3, record_);
  for (ConnectionId connection : {1, 2, 3}) {
    EXPECT_EQ(records_[connection].DebugString(), record_.DebugString());
    EXPECT_EQ(retains_[connection].committed(), 2);
  }
  JoinReplica();
  Call({3}, pb::Call::UPDATE);
  EXPECT_EQ(last_[3].round().version(), 2);
  const auto from = [](const char* node) { return testing::Property(&pb::EnginePlan::Part::source, node); };
  EXPECT_THAT(last_[3].round().plan().parts(), testing::UnorderedElementsAre(from("node1"), from("node2")));
  Publish();
  EXPECT_EQ(std::pair(records_[3].version(), records_[3].previous()), std::pair(3UL, 2UL));
}

TEST_F(RecoveryTest, EveryFieldOfTheRecordIsHandedOn) {
  record_.set_step(0);
  record_.set_delta(true);
  record_.mutable_reason()->set_detail("a reason");
  record_.set_wire_bytes(7);
  record_.set_adapter("an adapter");
  record_.add_retired(99);
  record_.set_unshared_key(5);
  record_.set_copies_differ("a difference");
  std::vector<const google::protobuf::FieldDescriptor*> set;
  pb::CommitRecord::GetReflection()->ListFields(record_, &set);
  ASSERT_EQ(set.size(), pb::CommitRecord::descriptor()->field_count());
  AttachTrainer();
  AttachWitness(3, record_);
  EXPECT_EQ(records_[1].DebugString(), record_.DebugString());
}

TEST_F(RecoveryTest, AnUpdateWaitsForTheTrainerToComeBack) {
  AttachWitness(3, record_);
  JoinReplica();
  Call({3}, pb::Call::UPDATE);
  now_ += 4s;
  AttachTrainer();
  EXPECT_EQ(last_[3].round().version(), 2);
}

TEST_F(RecoveryTest, AnUpdateWaitsOnlyBrieflyAndTheCommitIsStillTakenUpLater) {
  AttachWitness(3, record_);
  JoinReplica();
  Call({3}, pb::Call::UPDATE);
  coordinator_->Advance(now_ += 5s);
  EXPECT_EQ(last_[3].DebugString(), "member: 3\nsequence: 1\noutcome {\n}\n");
  AttachTrainer();
  EXPECT_EQ(committed(), 2);
}

TEST_F(RecoveryTest, NothingWaitsForAVersionThatANodeHasLost) {
  Attach(1);
  AttachWitness(3, record_);
  JoinReplica();
  Call({3}, pb::Call::UPDATE);
  EXPECT_TRUE(last_[3].has_outcome());
  AttachKeeper(2);
  JoinTrainer();
  EXPECT_EQ(committed(), 0);
  Publish();
  EXPECT_EQ(committed(), 3);
}

TEST_F(RecoveryTest, TheSameNumberFromAnotherCoordinatorIsAnotherVersion) {
  for (ConnectionId connection : {1, 2}) AttachKeeper(connection, /*incarnation=*/9);
  JoinTrainer();
  AttachWitness(3, record_);
  EXPECT_EQ(committed(), 0);
  record_.set_incarnation(9);
  AttachWitness(4, record_);
  EXPECT_EQ(records_[3].incarnation(), 9);
}

TEST_F(RecoveryTest, ATrainerOfAnotherLayoutCannotStandForTheCommit) {
  for (ConnectionId connection : {1, 2}) AttachKeeper(connection);
  Join(1, {1, ""});
  AttachWitness(3, record_);
  EXPECT_EQ(committed(), 0);
}

TEST_F(RecoveryTest, AnOlderCommitNeverStandsInForANewerOne) {
  pb::CommitRecord newer = record_;
  newer.set_version(5);
  AttachWitness(3, newer);
  AttachWitness(4, record_);
  AttachTrainer();
  EXPECT_EQ(committed(), 0);
}

TEST_F(RecoveryTest, ARecordThatComesAfterAVersionWasOpenedIsNotTakenUp) {
  AttachTrainer();
  Attach(3);
  JoinReplica();
  Call({1, 2}, pb::Call::PUBLISH);
  ASSERT_EQ(last_[1].fill().version(), 1);
  AttachWitness(4, record_);
  EXPECT_EQ(committed(), 0);
}

TEST_F(RecoveryTest, WhatTheNodesHaveReleasedIsNotTakenUpFromANodeThatMissedThat) {
  for (ConnectionId connection : {1, 2}) AttachKeeper(connection);
  coordinator_->Advance(now_ += 5min);
  ASSERT_TRUE(last_[0].has_release());
  AttachWitness(3, record_);
  JoinTrainer();
  EXPECT_EQ(committed(), 0);
}

TEST_F(RecoveryTest, ARecordThatCannotBeRightIsIgnored) {
  AttachTrainer();
  std::vector<pb::CommitRecord> wrong(4, record_);
  wrong[0].set_node_of_rank(1, 2);
  wrong[1].clear_node_of_rank();
  wrong[2].set_version(kMaxVersion + 1);
  wrong[3].add_node_of_rank(0);
  for (const pb::CommitRecord& record : wrong) {
    AttachWitness(3 + (&record - wrong.data()), record);
    EXPECT_EQ(committed(), 0) << record.DebugString();
  }
}

}  // namespace
}  // namespace weightsync::coordinator
