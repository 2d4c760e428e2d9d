#include "agent/publish/piece_server.h"

#include "tests/agent/nodes.h"

namespace weightsync::publish {
namespace {

class PieceServerTest : public NodesTest {
 protected:
  // How many bytes take a reader to the version, or -1 if some piece does not come.
  int64_t Cost(uint64_t held, uint64_t version) {
    ReaderDouble reader(model_, held, version);
    EXPECT_TRUE(node_.Fetch(reader).ok());
    return reader.pieces == 4 ? reader.bytes : -1;
  }

  const int64_t whole_ = 4 * delta::WholeFrameBytes(model_.list()[0].bytes());
  distribute::Upstream upstream_{node_.parts.peers};
};

TEST_F(PieceServerTest, SendsDeltasWhileItHasThemAndWholePiecesAfter) {
  for (const uint64_t version : {1, 2, 3}) trainer_.Publish(version);
  EXPECT_EQ(Cost(0, 3), whole_);
  EXPECT_EQ(Cost(1, 3), 4 * (model_.Delta(0, 1, 2).size() + model_.Delta(0, 2, 3).size()));
  trainer_.store.deltas().DropThrough(2);
  EXPECT_EQ(Cost(1, 3), whole_);
}

TEST_F(PieceServerTest, UndoesNewerDeltasToServeAnOlderVersion) {
  for (const uint64_t version : {1, 2, 3}) trainer_.Publish(version);
  EXPECT_EQ(Cost(0, 1), whole_);
  trainer_.store.deltas().DropThrough(2);
  EXPECT_EQ(Cost(0, 1), -1);
}

TEST_F(PieceServerTest, DescribesOnlyTheVersionsOfItsOwnCoordinator) {
  trainer_.Publish(1);
  ReaderDouble reader(model_, 0, 1);
  EXPECT_TRUE(reader.Describe(upstream_.all));
  EXPECT_FALSE(ReaderDouble(model_, 0, 2).Describe(upstream_.all));
  EXPECT_FALSE(trainer_.server.Describe(model_.list(), 1, kTestIncarnation + 1, false, LongWait()));
}

TEST_F(PieceServerTest, ReadsARankOnlyWhileItHoldsTheVersion) {
  trainer_.plan.set_keep(pb::PublishPlan::LIVE);
  trainer_.Publish(1);
  EXPECT_EQ(Cost(0, 1), -1);
  trainer_.server.SetRank(kTestMember, &trainer_.rank.memory);
  EXPECT_EQ(Cost(0, 1), whole_);
  trainer_.Train(2);
  EXPECT_EQ(Cost(0, 1), -1);
}

TEST_F(PieceServerTest, ADeferredVersionGetsItsFingerprintsAsItIsFetched) {
  trainer_.plan.set_keep(pb::PublishPlan::LIVE);
  trainer_.plan.set_fingerprinting(pb::PublishPlan::WHEN_FETCHED);
  EXPECT_TRUE(trainer_.Publish(1).deferred);
  trainer_.server.SetRank(kTestMember, &trainer_.rank.memory);
  trainer_.server.SetDeferred(kTestMember, 1);
  ReaderDouble reader(model_, 0, 1);
  for (distribute::PieceRequest& request : reader.requests) request.target.reset();
  ASSERT_OK(node_.Fetch(reader));
  EXPECT_EQ(reader.pieces, 4);
  trainer_.server.SetRank(kTestMember, nullptr);
  EXPECT_TRUE(reader.Describe(upstream_.all));
}

TEST_F(PieceServerTest, SaysWhenMemoryIsWhyItHasNothing) {
  trainer_.ledger.SetLimit("sync", trainer_.ledger.Held("sync") + model_.list().bytes() / 2);
  EXPECT_TRUE(trainer_.Publish(1).filled.has_refusal());
  ReaderDouble reader(model_, 0, 1);
  ASSERT_OK(node_.Fetch(reader));
  EXPECT_EQ(reader.pieces, 0);
  EXPECT_TRUE(reader.stats.refusal.value_or("").starts_with("the trainer's snapshot needs"));
}

TEST_F(PieceServerTest, RefusesAGetThatLacksFingerprints) {
  pb::PieceQuery query;
  query.add_lists()->set_pieces(model_.list().Pack());
  query.mutable_get()->add_known(0);
  EXPECT_TRUE(Says(trainer_.server.Read(query, nullptr, LongWait(), nullptr), "malformed"));
}

}  // namespace
}  // namespace weightsync::publish
