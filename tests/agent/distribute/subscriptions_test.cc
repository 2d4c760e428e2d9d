#include "agent/distribute/subscriptions.h"

#include "tests/agent/nodes.h"

namespace weightsync::distribute {
namespace {

class SubscriptionsTest : public NodesTest {
 protected:
  SubscriptionsTest() { trainer_.Publish(1); }

  // Whether the node's subscriptions alone describe the version, and bring all of it.
  bool Brings(TestNode& node, uint64_t held, uint64_t version) const {
    ReaderDouble reader(model_, held, version);
    Subscriptions& source = node.parts.subscriptions;
    return reader.Describe(source) && reader.Get({&source}).ok() && reader.pieces == 4;
  }

  std::shared_ptr<Interest> InterestIn(const std::string& source, uint64_t lane) const {
    const auto list = std::make_shared<PieceList>(PieceList::Unpack(model_.list().Pack(), source).value());
    return std::make_shared<Interest>(Interest{lane, {list}});
  }

  // A node that sends nothing, and whose streams take so long to end.
  static PeerDouble Silent(Duration to_end = {}) {
    return PeerDouble([to_end](const pb::PieceQuery&, const Wait& wait, const BatchHandler&) {
      wait.interrupt.Sleep(std::chrono::minutes(1));
      std::this_thread::sleep_for(to_end);
      return absl::CancelledError();
    });
  }

  // What an engine at version 1 gets of the first piece, after its node has been sent these frames.
  std::vector<Frame> RouteAfter(const std::vector<std::pair<uint64_t, Frame>>& frames,
                                uint64_t target) const {
    constexpr uint64_t kLast = 99;
    PeerDouble script([&](const pb::PieceQuery&, const Wait& wait, const BatchHandler& handler) {
      transport::BatchWriter out(handler);
      for (const auto& [version, frame] : frames) {
        out.batch().set_version(version);
        out.builder().Add({&frame, 1}, *out.batch().add_deliveries());
        RETURN_IF_ERROR(out.Send());
      }
      out.batch().set_version(kLast);
      out.batch().set_closed(true);
      RETURN_IF_ERROR(out.Send());
      wait.interrupt.Sleep(std::chrono::minutes(1));
      return absl::CancelledError();
    });
    const TestNetwork network = {{"trainer", &script}};
    TestNode node("node", network);
    Subscriptions& subscriptions = node.parts.subscriptions;
    subscriptions.Follow(1, interest_, 1);
    EXPECT_TRUE(Eventually([&] { return subscriptions.Prefetched(kLast) == kLast; }));
    ReaderDouble reader(model_, 1, target);
    std::vector<Frame> route;
    const auto copy = [&](PieceRequest&, Delivery&& delivery) {
      for (const Frame& frame : delivery.frames) {
        const auto bytes = std::make_shared<std::string>(frame.bytes);
        route.push_back({frame.header, *bytes, bytes});
      }
      return absl::OkStatus();
    };
    EXPECT_TRUE(subscriptions.Get(reader.search, PointersTo(reader.requests), copy).ok());
    subscriptions.Unfollow(1);
    EXPECT_EQ(node.ledger.Held("sync"), 0);
    return route;
  }
};

TEST_F(SubscriptionsTest, DeltasThatComeTwiceOrOutOfOrderAreAppliedOnceInOrder) {
  // Version 4 goes back to the weights of version 2.
  const std::map<uint64_t, Frame> deltas = {
      {2, model_.Delta(0, 1, 2)}, {3, model_.Delta(0, 2, 3)}, {4, model_.Delta(0, 3, 2)}};
  std::vector<uint64_t> arrivals = {2, 2, 3, 4};
  do {
    std::vector<std::pair<uint64_t, Frame>> script;
    script.reserve(arrivals.size());
    for (const uint64_t version : arrivals) script.emplace_back(version, deltas.at(version));
    for (const uint64_t target : {2, 3}) {
      const std::vector<Frame> route = RouteAfter(script, target);
      ASSERT_EQ(route.size(), target - 1);
      ASSERT_OK(store::CheckRoute(route, model_.list(), 0, model_.Fingerprint(0, 1),
                                  model_.Fingerprint(0, target)));
      TestModel::Values engine = model_.At(0, 1);
      TestModel::Apply(route, engine);
      EXPECT_TRUE(engine == model_.At(0, target));
    }
  } while (std::ranges::next_permutation(arrivals).found);
}

TEST_F(SubscriptionsTest, ALostOrDamagedDeltaLeavesNoRoute) {
  EXPECT_TRUE(RouteAfter({{3, model_.Delta(0, 2, 3)}}, 3).empty());
  const Frame sound = model_.Delta(0, 1, 2);
  std::string damaged(sound.bytes);
  damaged.back() ^= 1;
  EXPECT_TRUE(RouteAfter({{2, {sound.header, damaged}}, {3, model_.Delta(0, 2, 3)}}, 3).empty());
}

TEST_F(SubscriptionsTest, RanksShareOneStreamAndFramesStayUntilTheLastHasTheirVersion) {
  Subscriptions& subscriptions = node_.parts.subscriptions;
  for (const uint64_t rank : {1, 2}) subscriptions.Follow(rank, interest_, 1);
  trainer_.Publish(2);
  EXPECT_TRUE(Brings(node_, 1, 2));
  subscriptions.Follow(1, interest_, 2);
  trainer_.Publish(3);
  EXPECT_TRUE(Brings(node_, 2, 3));
  EXPECT_TRUE(Brings(node_, 1, 3));
  EXPECT_EQ(egress_.queries, 1);
  for (const uint64_t rank : {1, 2}) subscriptions.Follow(rank, interest_, 3);
  EXPECT_EQ(node_.ledger.Held("sync"), 0);
}

TEST_F(SubscriptionsTest, TheNextNodeFollowsItsRelayAndTurnsToTheTrainerWhenThatLeaves) {
  network_["first"] = &node_.relay;
  TestNode second("second", network_);
  second.SetChain({"first"});
  for (TestNode* node : {&node_, &second}) node->parts.subscriptions.Follow(1, interest_, 1);
  trainer_.Publish(2);
  EXPECT_TRUE(Brings(second, 1, 2));
  EXPECT_EQ(egress_.queries, 1);
  node_.parts.subscriptions.Unfollow(1);
  trainer_.Publish(3);
  EXPECT_TRUE(Eventually([&] { return Brings(second, 2, 3); }));
  EXPECT_EQ(second.fallbacks[pb::Reason::RELAY], 1);
}

TEST_F(SubscriptionsTest, TheNextNodeStaysWithARelayThatIsReplacingItsOwnStreams) {
  PeerDouble quick = Silent();
  PeerDouble slow = Silent(3 * transport::kHeartbeat);
  TestNetwork network = {{"trainer", &egress_}, {"quick", &quick}, {"slow", &slow}};
  TestNode first("first", network);
  PeerDouble relay(first.relay);
  network["first"] = &relay;
  TestNode second("second", network);
  first.SetChain({"quick"});
  first.parts.subscriptions.Follow(1, interest_, 1);
  first.parts.subscriptions.Follow(2, InterestIn("slow", kTestLane + 1), 1);
  second.SetChain({"first"});
  second.parts.subscriptions.Follow(1, interest_, 1);
  ASSERT_TRUE(Eventually([&] { return slow.queries == 1 && relay.queries == 1; }));
  first.SetChain({});  // Its two lanes now have the same relays, so one subscription replaces two.
  EXPECT_EQ(second.fallbacks[pb::Reason::RELAY], 0);
  EXPECT_EQ(relay.queries, 1);
}

TEST_F(SubscriptionsTest, AVersionClosesForTheNextNodeWhenTheLaneThatLaggedLeaves) {
  PeerDouble silent = Silent();
  TestNetwork network = {{"trainer", &egress_}, {"silent", &silent}};
  TestNode first("first", network);
  network["first"] = &first.relay;
  TestNode second("second", network);
  first.SetChain({"silent"});
  first.parts.subscriptions.Follow(1, InterestIn("silent", kTestLane), 1);
  first.parts.subscriptions.Follow(2, InterestIn("trainer", kTestLane + 1), 1);
  second.SetChain({"first"});
  second.parts.subscriptions.Follow(1, interest_, 1);
  trainer_.Publish(2);
  ASSERT_TRUE(Brings(second, 1, 2));
  std::this_thread::sleep_for(transport::kHeartbeat);  // The trainer's stream closes the version.
  EXPECT_EQ(second.parts.subscriptions.Prefetched(2), 1);
  first.parts.subscriptions.Unfollow(1);
  EXPECT_TRUE(Eventually([&] { return second.parts.subscriptions.Prefetched(2) == 2; }));
  EXPECT_EQ(second.fallbacks[pb::Reason::RELAY], 0);
}

TEST_F(SubscriptionsTest, ANodeWithNoRoomGetsFingerprintsAndFramesOnceItHasSome) {
  node_.ledger.SetLimit("sync", 0);
  node_.parts.subscriptions.Follow(1, interest_, 1);
  trainer_.Publish(2);
  EXPECT_TRUE(ReaderDouble(model_, 1, 2).Describe(node_.parts.subscriptions));
  EXPECT_EQ(egress_.frames, 0);
  node_.ledger.SetLimit("sync", std::nullopt);
  ASSERT_TRUE(Eventually([&] { return egress_.queries == 2; }));
  trainer_.Publish(3);
  EXPECT_TRUE(Brings(node_, 2, 3));
}

}  // namespace
}  // namespace weightsync::distribute
