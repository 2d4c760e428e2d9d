#include "agent/update/local_sources.h"

#include "tests/agent/nodes.h"

namespace weightsync::update {
namespace {

// An engine rank on the trainer's node.
class LocalSourcesTest : public NodesTest {
 protected:
  // How many of the version's pieces the source lends.
  int Lends(PieceSource& source, uint64_t version) const {
    ReaderDouble reader(model_, 0, version);
    reader.search.reader = Search::Reader::kTakesLoans;
    int lent = 0;
    const auto take = [&](PieceRequest& request, distribute::Delivery&& delivery) {
      TestModel::Values expected = model_.At(request.index, version);
      EXPECT_TRUE(delivery.loan &&
                  kernels::CpuKernels().Equal(delivery.loan->view, TestModel::ViewOf(expected).AsConst()));
      return ++lent, absl::OkStatus();
    };
    EXPECT_TRUE(source.Get(reader.search, distribute::PointersTo(reader.requests), take).ok());
    return lent;
  }

  const std::string self_ = "trainer";
};

TEST_F(LocalSourcesTest, TheStoreLendsItsPresentVersionAndGivesDeltasAsFrames) {
  for (const uint64_t version : {1, 2}) trainer_.Publish(version);
  StoreSource source(trainer_.server, self_);
  EXPECT_EQ(Lends(source, 2), 4);
  EXPECT_EQ(Lends(source, 1), 0);
  ReaderDouble reader(model_, 1, 2);
  EXPECT_TRUE(reader.Describe(source));
  ASSERT_OK(reader.Get({&source}));
  EXPECT_EQ(reader.pieces, 4);
  StoreSource elsewhere(trainer_.server, node_.parts.peers.self());
  EXPECT_EQ(Lends(elsewhere, 2), 0);
}

TEST_F(LocalSourcesTest, ATrainerRankLendsWhatItStillHoldsIfThereIsRoomForBuffers) {
  trainer_.plan.set_keep(pb::PublishPlan::LIVE);
  trainer_.Publish(1);
  const RankDouble engine(model_, trainer_.account);
  Pass pass(engine.memory.pump, LongWait());
  LiveSource source(trainer_.server, self_, trainer_.account.For(Need::kCache), pass, kBlockBytes);
  EXPECT_EQ(Lends(source, 1), 0);
  trainer_.server.SetRank(kTestMember, &trainer_.rank.memory);
  trainer_.rank.Set(2, model_.At(2, 2));
  EXPECT_EQ(Lends(source, 1), 3);
  trainer_.ledger.SetLimit("sync", trainer_.ledger.Held("sync"));
  EXPECT_EQ(Lends(source, 1), 0);
  EXPECT_EQ(trainer_.ledger.Refusal("sync"), "");
}

}  // namespace
}  // namespace weightsync::update
