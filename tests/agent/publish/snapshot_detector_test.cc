#include "agent/publish/snapshot_detector.h"

#include "tests/agent/nodes.h"

namespace weightsync::publish {
namespace {

class SnapshotDetectorTest : public NodesTest {
 protected:
  SnapshotDetectorTest() { EXPECT_EQ(trainer_.Publish(1).filled.undiffed(), 4 * 4096); }

  std::optional<Frame> DeltaOf(uint32_t index) {
    return trainer_.store.deltas().Find(2, model_.list().id(index));
  }
};

TEST_F(SnapshotDetectorTest, MakesADeltaOfEachPieceThatChangedAndOfNoOther) {
  trainer_.rank.Set(1, model_.At(1, 4));
  const Published published = trainer_.Write(2).value();
  EXPECT_EQ(published.changed, 3);
  EXPECT_EQ(published.filled.undiffed(), 0);
  const Frame expected = model_.Delta(1, 1, 4);
  EXPECT_EQ(published.filled.wire_bytes(), expected.size());
  EXPECT_TRUE(DeltaOf(1).value_or(Frame()).bytes == expected.bytes);
  EXPECT_FALSE(DeltaOf(0));
  EXPECT_TRUE(trainer_.store.manifests().Fingerprint(2, model_.list().id(0)) == model_.Fingerprint(0, 1));
}

TEST_F(SnapshotDetectorTest, APieceOfWhichMostChangedGoesWholeAndTheLastCommitSurvivesIt) {
  trainer_.rank.Set(1, model_.At(1, 4000));
  EXPECT_EQ(trainer_.Write(2).value().changed, 3999);
  EXPECT_FALSE(DeltaOf(1));
  EXPECT_TRUE(trainer_.store.manifests().ChangedDensely(model_.list().id(1), model_.Fingerprint(1, 1)));
  ReaderDouble reader(model_, 0, 1);
  ASSERT_OK(node_.Fetch(reader));
  EXPECT_EQ(reader.pieces, 4);
}

TEST_F(SnapshotDetectorTest, ADeltaWithNoRoomIsReportedAndThePieceGoesWhole) {
  trainer_.ledger.SetLimit("sync", trainer_.ledger.Held("sync"));
  EXPECT_TRUE(absl::IsResourceExhausted(trainer_.Publish(2).refusal));
  ReaderDouble reader(model_, 1, 2);
  ASSERT_OK(node_.Fetch(reader));
  EXPECT_GT(reader.bytes, model_.list().bytes());
}

TEST_F(SnapshotDetectorTest, ANewNanFailsThePublishByName) {
  trainer_.plan.set_screening(pb::PublishPlan::SCREEN_ALL);
  trainer_.rank.values[2][7] = 0x7fc0;
  const absl::Status failure = trainer_.Write(2).status();
  EXPECT_TRUE(absl::IsDataLoss(failure) && Says(failure, "w1002")) << failure;
}

}  // namespace
}  // namespace weightsync::publish
