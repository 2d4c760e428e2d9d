#include "agent/distribute/peer_source.h"

#include "tests/agent/nodes.h"

namespace weightsync::distribute {
namespace {

class PeerSourceTest : public NodesTest {
 protected:
  PeerSourceTest() { trainer_.Publish(1); }

  ReaderDouble reader_{model_, 0, 1};
};

TEST_F(PeerSourceTest, ARelayThatFailsIsPassedOverByName) {
  PeerDouble down([](auto&&...) { return Unavailable("it is down."); });
  network_["relay"] = &down;
  node_.SetChain({"relay"});
  ASSERT_OK(node_.Fetch(reader_));
  EXPECT_EQ(reader_.pieces, 4);
  EXPECT_TRUE(reader_.stats.passed_over == "The relay at relay was passed over: it is down.");
  EXPECT_EQ(down.queries, 1);
}

TEST_F(PeerSourceTest, AFrameThatIsDamagedOnItsWayComesAgain) {
  PeerDouble flaky([&](const pb::PieceQuery& query, const Wait& wait, const BatchHandler& handler) {
    return egress_.Read(query, nullptr, wait, [&](pb::PieceBatch&& batch, const Payload& payload) {
      if (egress_.queries == 1) payload.host.get()[batch.deliveries(2).offset() + 100] ^= std::byte{1};
      return handler(std::move(batch), payload);
    });
  });
  network_["trainer"] = &flaky;
  ASSERT_OK(node_.Fetch(reader_));
  EXPECT_EQ(reader_.pieces, 4);
  EXPECT_EQ(reader_.stats.damaged_frames, 1);
  EXPECT_EQ(egress_.frames, 5);
}

TEST_F(PeerSourceTest, AnAnswerToNoRequestIsAnError) {
  PeerDouble wrong([](const pb::PieceQuery&, const Wait&, const BatchHandler& handler) {
    pb::PieceBatch batch;
    batch.add_deliveries()->set_piece(4);
    return handler(std::move(batch), {});
  });
  network_["trainer"] = &wrong;
  EXPECT_TRUE(Says(node_.Fetch(reader_), "sent more than it was asked for"));
}

}  // namespace
}  // namespace weightsync::distribute
