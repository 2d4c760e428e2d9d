#include <random>

#include "tests/agent/sync/coordinator_fixture.h"

namespace weightsync {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

// The trainer is on node 1. Unless a test says otherwise, replica N is member N, alone on node N.
class RelaysTest : public CoordinatorFixture {
 protected:
  RelaysTest() {
    Attach(1);
    for (uint32_t rank : {0, 1}) Join(1 + rank, {1, "", rank, 2});
  }

  void Add(std::initializer_list<uint64_t> members) {
    for (uint64_t member : members) {
      Attach(member);
      Join(member, {member, std::to_string(member)});
    }
  }
  pb::Round Begin(uint64_t member) {
    Call({member}, pb::Call::UPDATE);
    return last_[member].round();
  }
  // Those of each of its lanes, in turn.
  std::vector<std::string> FeedersOf(LinkId link) {
    std::vector<std::string> nodes;
    for (const auto& lane : retains_[link].feeders())
      nodes.insert(nodes.end(), lane.nodes().begin(), lane.nodes().end());
    return nodes;
  }
  void Update(std::initializer_list<uint64_t> members) {
    for (uint64_t member : members) {
      Begin(member);
      Done({member, member});
    }
  }
};

TEST_F(RelaysTest, NodesFetchFromTheTwoThatBeganLastBeforeThem) {
  Add({3, 4, 5, 6});
  Publish();
  EXPECT_THAT(Begin(5).relays(), IsEmpty());
  EXPECT_THAT(Begin(3).relays(), ElementsAre("node5"));
  EXPECT_THAT(Begin(6).relays(), ElementsAre("node3", "node5"));
  EXPECT_THAT(Begin(4).relays(), ElementsAre("node6", "node3"));
  for (uint64_t member : {5, 3, 6}) EXPECT_TRUE(last_[member].round().share());
  EXPECT_FALSE(last_[4].round().share());  // Nobody comes after it.
}

TEST_F(RelaysTest, ANodeThatTriesAgainKeepsItsPlace) {
  Add({3, 4, 5});
  Publish();
  for (uint64_t member : {3, 4, 5}) Begin(member);
  EXPECT_THAT(Begin(3).relays(), IsEmpty());
  EXPECT_THAT(Begin(4).relays(), ElementsAre("node3"));
}

TEST_F(RelaysTest, ReplicasOnOneNodeShareWithoutRelaying) {
  Add({3});
  Join(4, {3, "4"});
  Publish();
  EXPECT_TRUE(Begin(3).share());
  const pb::Round second = Begin(4);
  EXPECT_TRUE(second.share());
  EXPECT_THAT(second.relays(), IsEmpty());
}

TEST_F(RelaysTest, OnlyRanksOfOneLayoutRelayOrFeedOneAnother) {
  Add({3});
  Attach(4);
  for (uint32_t rank : {0, 1}) Join(4 + rank, {4, "wide", rank, 2});
  Publish();
  EXPECT_FALSE(Begin(3).share());
  Call({4, 5}, pb::Call::UPDATE);
  EXPECT_THAT(last_[4].round().relays(), IsEmpty());
  Done({3, 3, 4, 5, 4, 5});
  ASSERT_EQ(last_[4].outcome().version(), 1);
  EXPECT_THAT(FeedersOf(4), IsEmpty());
}

TEST_F(RelaysTest, AJoinerIsNotChainedToNodesThatFetchOnlyDeltasButMayUseTheirStores) {
  Add({3, 4});
  Publish();
  Update({3, 4});
  Publish();
  Add({5});
  EXPECT_TRUE(Begin(3).share());
  const pb::Round joining = Begin(5);
  EXPECT_THAT(joining.relays(), IsEmpty());
  EXPECT_THAT(joining.stores(), ElementsAre("node3", "node4"));
}

TEST_F(RelaysTest, AStoreWithABaseIsOfferedFirst) {
  Add({3, 4, 5});
  Publish();
  Update({3, 4});
  Call({4}, pb::Call::OFFLOAD);
  EXPECT_THAT(Begin(5).stores(), ElementsAre("node4", "node3"));
}

TEST_F(RelaysTest, AReplicaThatHoldsTheVersionUsesNoRelay) {
  Add({3, 4, 5});
  Publish();
  Update({3, 4});
  const pb::Round again = Begin(4);
  EXPECT_EQ(again.version(), 1);
  EXPECT_THAT(again.relays(), IsEmpty());
  EXPECT_FALSE(again.share());
}

TEST_F(RelaysTest, ALostNodeLeavesItsChains) {
  Add({3, 4, 5, 6});
  Publish();
  Update({3, 4, 5});
  EXPECT_THAT(FeedersOf(5), ElementsAre("node4", "node3"));
  coordinator_->Detach(4, now_);
  EXPECT_THAT(FeedersOf(5), ElementsAre("node3"));
  EXPECT_THAT(Begin(6).relays(), ElementsAre("node5", "node3"));
}

TEST_F(RelaysTest, AnOffloadedNodeFeedsOthersOnlyIfItKeepsABase) {
  Add({3, 4});
  Publish();
  Update({3, 4});
  Call({3}, pb::Call::OFFLOAD);
  EXPECT_THAT(FeedersOf(4), ElementsAre("node3"));
  coordinator_->SetSpec({.groups = {{.keep_base = Spec::KeepBase::kNever}}});
  coordinator_->Advance(now_);
  EXPECT_THAT(FeedersOf(4), IsEmpty());
}

TEST_F(RelaysTest, AVersionThatWillBeRelayedIsFingerprintedBeforeItStreams) {
  coordinator_->SetSpec({.mode = Spec::Mode::kFull, .reject_non_finite = false});
  const auto defers = [&](std::initializer_list<uint64_t> replicas) {
    for (uint64_t member : replicas) {
      pb::Event event;
      event.mutable_call()->set_version(1);
      ++sequences_[member];
      Send(member, event);
    }
    Call({1, 2}, pb::Call::PUBLISH);
    EXPECT_TRUE(last_[1].has_fill());
    return last_[1].fill().defer();
  };
  Add({3});
  EXPECT_TRUE(defers({3}));
  Add({4});
  EXPECT_FALSE(defers({3, 4}));
  Done({1, 2});
  EXPECT_TRUE(last_[1].has_deliver());
}

TEST_F(RelaysTest, FeedsFormOneChainWhateverComesAndGoes) {
  constexpr LinkId kNodes = 8;
  std::mt19937 random(7);
  Add({99});
  Publish();
  std::vector<std::pair<std::string, LinkId>> order;  // In which the nodes began to follow.
  for (LinkId link = 100; link < 300; ++link) {
    const pb::NodeHello hello = HelloOf(3 + random() % kNodes);
    // The node is new, or has connected again before its last link was seen to end.
    coordinator_->Attach(link, hello, now_);
    std::erase_if(order, [&](const auto& node) { return node.first == hello.node(); });
    if (random() % 4 != 0) {
      Join(link, {link, std::to_string(link)});
      Update({link});
      order.emplace_back(hello.node(), link);
    }
    std::vector<std::string> nearest;
    for (const auto& [address, its_link] : order) {
      ASSERT_THAT(FeedersOf(its_link), testing::ElementsAreArray(nearest)) << "at link " << link;
      nearest.insert(nearest.begin(), address);
      nearest.resize(std::min<size_t>(nearest.size(), 2));
    }
  }
}

}  // namespace
}  // namespace weightsync
