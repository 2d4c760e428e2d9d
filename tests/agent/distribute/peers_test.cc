#include "agent/distribute/peers.h"

#include "tests/agent/nodes.h"

namespace weightsync::distribute {
namespace {

class PeersTest : public testing::Test {
 protected:
  using Query = pb::PieceQuery;

  PeersTest() { node_.SetChain({"near", "far"}); }

  std::string RelayFor(Query::BodyCase kind) const {
    return peers_.RelayFor(kTestLane, false, kind).value_or("none");
  }

  const TestNetwork network_;
  TestNode node_{"node", network_};
  Peers& peers_ = node_.parts.peers;
};

TEST_F(PeersTest, ChoosesTheNearestRelayThatHasNotFailedSuchAQuery) {
  EXPECT_EQ(RelayFor(Query::kGet), "near");
  peers_.NoteResult("near", Query::kGet, Unavailable("no."));
  EXPECT_EQ(RelayFor(Query::kGet), "far");
  EXPECT_EQ(RelayFor(Query::kWatch), "near");
  peers_.NoteResult("far", Query::kDescribe, Unavailable("no."));
  EXPECT_EQ(RelayFor(Query::kGet), "none");
  peers_.NoteResult("near", Query::kGet, absl::OkStatus());
  EXPECT_EQ(RelayFor(Query::kGet), "near");
}

TEST_F(PeersTest, ASilentRelayIsAskedNothingUntilTheChainChanges) {
  peers_.NoteResult("near", Query::kGet, Timeout("silent."));
  node_.SetChain({"near", "far"});
  EXPECT_EQ(RelayFor(Query::kWatch), "far");
  node_.SetChain({"near"});
  EXPECT_EQ(RelayFor(Query::kWatch), "near");
}

TEST_F(PeersTest, OnlyAFreshReaderAsksARelayThatIsNotSubscribed) {
  pb::Retain retain;
  *retain.add_chains() = peers_.ChainOf(kTestLane);
  retain.mutable_chains(0)->clear_subscribed();
  EXPECT_TRUE(peers_.SetChains(retain));
  EXPECT_EQ(RelayFor(Query::kGet), "none");
  EXPECT_TRUE(peers_.RelayFor(kTestLane, /*fresh=*/true, Query::kGet) == "near");
  EXPECT_FALSE(peers_.RelayFor(kTestLane + 1, /*fresh=*/true, Query::kGet));
}

TEST_F(PeersTest, AReadOfARelayEndsAfterTheIdleTimeout) {
  node_.timeout = std::chrono::seconds(1);
  PeerDouble frozen([](const Query&, const Wait& wait, const BatchHandler&) {
    wait.interrupt.Sleep(wait.deadline - Clock::now());
    return wait.interrupt.status();
  });
  Query query;
  query.set_role(Query::RELAY);
  EXPECT_EQ(peers_.Read(frozen, "near", query, nullptr, LongWait(), nullptr),
            Timeout("the agent at near was silent for 750ms."));
}

}  // namespace
}  // namespace weightsync::distribute
