#include "agent/publish/adamw_detector.h"

#include "tests/agent/nodes.h"

namespace weightsync::publish {
namespace {

// The node keeps no snapshot, and its rank has followed the optimizer since version 1.
class AdamWDetectorTest : public NodesTest {
 protected:
  AdamWDetectorTest() {
    trainer_.plan.set_keep(pb::PublishPlan::UNNEEDED);
    trainer_.Publish(1);
    trainer_.plan.set_changes(pb::PublishPlan::ADAMW);
    trainer_.marks.set_since(1);
    trainer_.marks.mutable_unmarked()->Resize(4, 0);
  }

  // How many of the version's pieces reach an engine at version 1 whole. The rest must come as deltas.
  int64_t WholePieces(uint64_t version) {
    ReaderDouble reader(model_, 1, version);
    EXPECT_TRUE(node_.Fetch(reader).ok());
    EXPECT_EQ(reader.pieces, 4);
    return reader.bytes / model_.list()[0].bytes();
  }
};

TEST_F(AdamWDetectorTest, MarksBecomeDeltasWithNoSnapshot) {
  EXPECT_EQ(trainer_.Publish(2).changed, 4);
  EXPECT_EQ(WholePieces(2), 0);
  EXPECT_EQ(trainer_.ledger.Held("sync", Tag::kStore), 0);
}

TEST_F(AdamWDetectorTest, TheOnlyFormOfAVersionThatIsOwedIsNotEvicted) {
  trainer_.Publish(2);
  trainer_.ledger.SetLimit("sync", trainer_.ledger.Held("sync"));
  EXPECT_FALSE(trainer_.account.Acquire(Tag::kWindow, "a joiner", 1).ok());
  EXPECT_EQ(WholePieces(2), 0);
}

TEST_F(AdamWDetectorTest, MoreMarksThanExpectedAreListedInASecondPass) {
  EXPECT_EQ(trainer_.Publish(501).changed, 4 * 500);
  EXPECT_EQ(WholePieces(501), 0);
}

TEST_F(AdamWDetectorTest, AShardWithNoMarksGoesWholeWithItsReason) {
  trainer_.marks.set_unmarked(2, 1);
  trainer_.marks.add_reasons("the optimizer does not own it");
  EXPECT_EQ(trainer_.Publish(2).filled.unmarked(), "w1002 went whole: the optimizer does not own it.");
  EXPECT_EQ(WholePieces(2), 1);
}

TEST_F(AdamWDetectorTest, MarksThatBeganAfterTheLastCommitAreNotBelieved) {
  trainer_.marks.set_since(2);
  EXPECT_EQ(trainer_.Publish(3).filled.diffed(), 0);
  EXPECT_EQ(WholePieces(3), 4);
}

}  // namespace
}  // namespace weightsync::publish
