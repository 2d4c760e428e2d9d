#include <random>

#include "agent/plan/piece_list.h"
#include "tests/agent/coordinator/coordinator_fixture.h"

namespace weightsync::coordinator {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// The trainer is on node 1. Unless a test says otherwise, replica N is member N, alone on node N.
class TopologyTest : public CoordinatorFixture {
 protected:
  TopologyTest() {
    Attach(1);
    for (uint32_t rank : {0, 1}) Join(1 + rank, {1, "", rank, 2});
  }

  void Add(std::initializer_list<uint64_t> members) {
    for (uint64_t member : members) {
      Attach(member);
      Join(member, {member, std::to_string(member)});
    }
  }
  void Update(std::initializer_list<uint64_t> members) {
    for (uint64_t member : members) {
      Call({member}, pb::Call::UPDATE);
      Done({member, member});
    }
  }
  // As the node was last told. It is in one lane at most.
  pb::Chain ChainOf(ConnectionId node) {
    const auto& chains = retains_[node].chains();
    EXPECT_LE(chains.size(), 1);
    return chains.empty() ? pb::Chain() : chains[0];
  }
};

TEST_F(TopologyTest, NodesFetchFromTheTwoThatJoinedLastBeforeThem) {
  Add({5, 3, 6, 4});
  EXPECT_THAT(ChainOf(5).upstream(), IsEmpty());
  EXPECT_THAT(ChainOf(3).upstream(), ElementsAre("node5"));
  EXPECT_THAT(ChainOf(6).upstream(), ElementsAre("node3", "node5"));
  EXPECT_THAT(ChainOf(4).upstream(), ElementsAre("node6", "node3"));
  for (ConnectionId node : {5, 3, 6}) EXPECT_TRUE(ChainOf(node).has_downstream());
  EXPECT_FALSE(ChainOf(4).has_downstream());
  EXPECT_THAT(retains_[1].chains(), IsEmpty());
}

TEST_F(TopologyTest, ANodeKeepsItsPlaceWhateverTheOrderOfUpdates) {
  Add({3, 4, 5});
  Publish();
  Update({5, 4, 3});
  EXPECT_THAT(ChainOf(3).subscribed(), IsEmpty());
  EXPECT_THAT(ChainOf(4).subscribed(), ElementsAre("node3"));
  EXPECT_THAT(ChainOf(5).subscribed(), ElementsAre("node4", "node3"));
}

TEST_F(TopologyTest, AJoinerChangesNothingButThatTheLastNodeHasOneAfterIt) {
  Add({3, 4, 5});
  Publish();
  Update({3, 4, 5});
  std::map<ConnectionId, pb::Chain> expected;
  for (ConnectionId node : {3, 4, 5}) expected[node] = ChainOf(node);
  expected[5].set_has_downstream(true);
  Add({6});
  for (const auto& [node, chain] : expected) EXPECT_EQ(ChainOf(node).DebugString(), chain.DebugString());
}

TEST_F(TopologyTest, ReplicasOnOneNodeMakeNoChain) {
  Add({3});
  Join(4, {3, "4"});
  EXPECT_THAT(retains_[3].chains(), IsEmpty());
}

TEST_F(TopologyTest, OnlyRanksOfOneLayoutShareAChain) {
  Add({3});
  for (ConnectionId node : {4, 6}) {
    Attach(node);
    for (uint32_t rank : {0, 1}) Join(node + rank, {node, "wide" + std::to_string(node), rank, 2});
  }
  EXPECT_THAT(retains_[3].chains(), IsEmpty());
  ASSERT_EQ(retains_[6].chains_size(), 2);
  EXPECT_NE(retains_[6].chains(0).lane(), retains_[6].chains(1).lane());
  for (const pb::Chain& chain : retains_[6].chains()) EXPECT_THAT(chain.upstream(), ElementsAre("node4"));
}

TEST_F(TopologyTest, ANodeIsSubscribedToAndAskedAsAHolderOnlyAfterItsFirstUpdate) {
  Add({3, 4, 5});
  Publish();
  Update({3});
  EXPECT_THAT(ChainOf(5).upstream(), ElementsAre("node4", "node3"));
  EXPECT_THAT(ChainOf(5).subscribed(), ElementsAre("node3"));
  EXPECT_THAT(ChainOf(5).holders(), ElementsAre("node3"));
  EXPECT_THAT(ChainOf(3).holders(), IsEmpty());
  Update({4});
  EXPECT_THAT(ChainOf(3).holders(), ElementsAre("node4"));
}

TEST_F(TopologyTest, AHolderWithAHostCopyIsOfferedFirst) {
  Add({3, 4, 5});
  Publish();
  Update({3, 4});
  Call({4}, pb::Call::OFFLOAD);
  EXPECT_THAT(ChainOf(5).holders(), ElementsAre("node4", "node3"));
}

TEST_F(TopologyTest, ALostNodeLeavesItsChains) {
  Add({3, 4, 5, 6});
  Publish();
  Update({3, 4, 5});
  EXPECT_THAT(ChainOf(5).subscribed(), ElementsAre("node4", "node3"));
  coordinator_->Detach(4, now_);
  EXPECT_THAT(ChainOf(5).subscribed(), ElementsAre("node3"));
  EXPECT_THAT(ChainOf(6).upstream(), ElementsAre("node5", "node3"));
  EXPECT_THAT(ChainOf(6).holders(), ElementsAre("node3", "node5"));
}

TEST_F(TopologyTest, AnOffloadedNodeStaysSubscribedOnlyIfItKeepsAHostCopy) {
  Add({3, 4});
  Publish();
  Update({3, 4});
  Call({3}, pb::Call::OFFLOAD);
  EXPECT_THAT(ChainOf(4).subscribed(), ElementsAre("node3"));
  coordinator_->SetSpec({.groups = {{.keep_base = Spec::KeepBase::kNever}}});
  coordinator_->Advance(now_);
  EXPECT_THAT(ChainOf(4).subscribed(), IsEmpty());
}

TEST_F(TopologyTest, RoomIsSetAsideForARanksTablesUntilItsFirstUpdate) {
  constexpr int64_t kPieces = 2;  // One from each trainer rank.
  Add({3});
  Publish();
  EXPECT_EQ(retains_[3].set_aside_bytes(),
            kPieces * (plan::kTableBytesPerListedPiece + plan::kTableBytesPerRankPiece));
  Update({3});
  EXPECT_EQ(retains_[3].set_aside_bytes(), 0);
}

TEST_F(TopologyTest, RoomIsSetAsideForAnEngineThatJoinedBeforeTheTrainer) {
  Restart();
  Add({3});
  Attach(1);
  for (uint32_t rank : {0, 1}) Join(1 + rank, {1, "", rank, 2});
  EXPECT_GT(retains_[3].set_aside_bytes(), 0);
}

TEST_F(TopologyTest, AVersionThatWillBeRelayedIsFingerprintedBeforeItIsReadLive) {
  coordinator_->SetSpec({.mode = Spec::Mode::kFull, .reject_non_finite = false});
  const auto publish_to = [&](std::initializer_list<uint64_t> replicas) {
    for (uint64_t member : replicas) {
      pb::Event event;
      event.mutable_call()->set_version(committed() + 1);
      ++sequences_[member];
      Send(member, event);
    }
    Publish();
    EXPECT_TRUE(last_[1].has_deliver());
    return records_[1].plan().fingerprinting();
  };
  Add({3});
  EXPECT_EQ(publish_to({3}), pb::PublishPlan::WHEN_FETCHED);
  Add({4});
  EXPECT_EQ(publish_to({3, 4}), pb::PublishPlan::BEFORE_COMMIT);
}

TEST_F(TopologyTest, NodesFormOneChainWhateverComesAndGoes) {
  constexpr ConnectionId kNodes = 8;
  std::mt19937 random(7);
  Add({99});
  Publish();
  Update({99});
  std::vector<std::pair<std::string, ConnectionId>> order = {{"node99", 99}};  // In which their ranks joined.
  for (ConnectionId connection = 100; connection < 300; ++connection) {
    const pb::NodeHello hello = HelloOf(3 + random() % kNodes);
    // The node is new, or has connected again before its last connection was seen to end.
    coordinator_->Attach(connection, hello, now_);
    std::erase_if(order, [&](const auto& node) { return node.first == hello.node(); });
    if (random() % 4 != 0) {
      Join(connection, {connection, std::to_string(connection)});
      Update({connection});
      order.emplace_back(hello.node(), connection);
    }
    std::vector<std::string> nearest;
    for (const auto& [address, node] : order) {
      ASSERT_THAT(ChainOf(node).upstream(), testing::ElementsAreArray(nearest)) << "at " << connection;
      ASSERT_THAT(ChainOf(node).subscribed(), testing::ElementsAreArray(nearest)) << "at " << connection;
      nearest.insert(nearest.begin(), address);
      nearest.resize(std::min<size_t>(nearest.size(), 2));
    }
  }
}

}  // namespace
}  // namespace weightsync::coordinator
