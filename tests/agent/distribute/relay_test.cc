#include "agent/distribute/relay.h"

#include "tests/agent/nodes.h"

namespace weightsync::distribute {
namespace {

// A chain of three nodes, and a model of 40 MiB.
class RelayTest : public NodesTest {
 protected:
  static constexpr int kPieces = 40;

  RelayTest() : NodesTest(kPieces, kBlockBytes / 2) {
    trainer_.Publish(1);
    std::vector<std::string> before;
    for (TestNode* node : chain_) {
      node->SetChain(before, node != &third_);
      before.insert(before.begin(), node->parts.peers.self());
      network_[before.front()] = &node->relay;
    }
  }

  void Update(TestNode& node) const {
    ReaderDouble reader(model_, 0, 1);
    Upstream upstream{node.parts.peers};
    CachedSource cached(node.parts, &upstream.all);
    EXPECT_TRUE(reader.Describe(cached));
    ASSERT_OK(node.Fetch(reader));
    EXPECT_EQ(reader.pieces, kPieces);
    EXPECT_FALSE(reader.stats.passed_over);
  }

  TestNode second_{"second", network_};
  TestNode third_{"third", network_};
  const std::array<TestNode*, 3> chain_ = {&node_, &second_, &third_};
};

TEST_F(RelayTest, NodesWithRoomForATenthOfTheModelCostTheTrainerOneCopy) {
  for (TestNode* node : chain_) {
    node->ledger.SetLimit("sync", model_.list().bytes() / 10);
    node->parts.cache.SetReader(1, {{kTestLane, 0, false}});
  }
  std::vector<std::jthread> updates;
  for (TestNode* node : chain_) updates.emplace_back([this, node] { Update(*node); });
  updates.clear();
  EXPECT_EQ(egress_.frames, kPieces);
  EXPECT_EQ(egress_.queries, 2);
}

TEST_F(RelayTest, AJoinerCostsTheNodesBeforeItNoMemory) {
  for (TestNode* node : {&node_, &second_}) {
    node->ledger.SetLimit("sync", std::nullopt);
    node->parts.cache.SetReader(1, {{kTestLane, 1, false}});
  }
  Update(third_);
  EXPECT_EQ(node_.ledger.Peak("sync") + second_.ledger.Peak("sync"), 0);
}

TEST_F(RelayTest, ItsHostCopyServesTheNextNodeInTheTrainersPlace) {
  node_.SetChain({});
  HostCopy& copy = node_.parts.host_copy;
  ASSERT_OK(copy.AddClaim(1, interest_, 1, node_.account));
  copy.SetUse(1, HostCopy::Use::kLoading);
  copy.Pin({1, kTestIncarnation}, LongWait());
  second_.SetChain({"first"});
  Update(second_);
  EXPECT_EQ(egress_.frames, kPieces);
}

}  // namespace
}  // namespace weightsync::distribute
