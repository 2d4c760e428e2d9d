#include "agent/distribute/subscription.h"

#include "tests/agent/nodes.h"

namespace weightsync::distribute {
namespace {

// One list from each of eight trainer nodes, which are all one double.
class SubscriptionTest : public NodesTest {
 protected:
  static constexpr int kTrainerNodes = 8;

  SubscriptionTest() {
    network_["relay"] = &relay_;
    for (int i = 0; i < kTrainerNodes; ++i) {
      const std::string source = absl::StrCat("trainer", i);
      network_[source] = &trainers_;
      lists_[i] = {std::make_shared<PieceList>(PieceList::Unpack(model_.list().Pack(), source).value()),
                   true};
    }
  }

  // Closes version 2, and then holds the stream open.
  static absl::Status Serve(const pb::PieceQuery&, const Wait& wait, const BatchHandler& handler) {
    pb::PieceBatch batch;
    batch.set_version(2);
    batch.set_closed(true);
    RETURN_IF_ERROR(handler(std::move(batch), {}));
    wait.interrupt.Sleep(std::chrono::minutes(1));
    return absl::CancelledError();
  }
  void Follow() {
    const Subscription::Owner owner{[](pb::PieceBatch&, const Payload&) {}, [](const std::string*) {},
                                    [] { return 1.0; }, [] { return 1; }};
    const Subscription subscription(node_.parts.peers, owner, kTestLane, lists_, 1);
    for (const auto& [source, progress] : subscription.progress()) {
      EXPECT_TRUE(Eventually([&, &name = source] { return subscription.progress().at(name).closed == 2; }));
      EXPECT_TRUE(!subscription.Awaits(source, 2) && subscription.Awaits(source, 3));
    }
  }

  bool relay_fails_ = false;
  PeerDouble trainers_{Serve};
  PeerDouble relay_{[this](const pb::PieceQuery& query, const Wait& wait, const BatchHandler& handler) {
    EXPECT_EQ(query.lists_size(), kTrainerNodes);
    return relay_fails_ ? absl::UnavailableError("gone") : Serve(query, wait, handler);
  }};
  Subscription::Lists lists_;
};

TEST_F(SubscriptionTest, TheFirstNodeOfAChainHasAStreamFromEachTrainerNode) {
  Follow();
  EXPECT_EQ(trainers_.queries, kTrainerNodes);
}

TEST_F(SubscriptionTest, ALaterNodeHasOneStreamHoweverManyTrainerNodesThereAre) {
  node_.SetChain({"relay"});
  Follow();
  EXPECT_EQ(relay_.queries, 1);
  EXPECT_EQ(trainers_.queries, 0);
}

TEST_F(SubscriptionTest, ARelayThatFailsIsCountedAndPassedOver) {
  relay_fails_ = true;
  node_.SetChain({"relay"});
  Follow();
  EXPECT_GE(trainers_.queries, kTrainerNodes);
  EXPECT_GE(node_.fallbacks[pb::Reason::RELAY], 1);
}

}  // namespace
}  // namespace weightsync::distribute
