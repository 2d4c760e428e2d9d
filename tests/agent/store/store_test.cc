#include "agent/store/store.h"

#include "tests/agent/model.h"

namespace weightsync::store {
namespace {

class StoreTest : public testing::Test {
 protected:
  StoreTest() {
    EXPECT_TRUE(store_.Replan(model_.sources()).ok());
    ledger_.SetLimit("sync", limit_);
  }

  // Overwrites the first block as a publish would. Returns how many older copies it then has.
  size_t Overwrite(uint64_t version) {
    const StoredBlock& block = store_.blocks()->blocks[0];
    absl::MutexLock lock(&block.copies->mutex);
    store_.KeepIfPinned(block, *block.copies);
    block.copies->current.version = version;
    return block.copies->kept.size();
  }
  bool Grants(int64_t bytes, Need need) {
    return ledger_.Acquire("sync", Tag::kWindow, "another", bytes, need).ok();
  }

  const TestModel model_{4};
  const int64_t limit_ = 1 << 20;
  memory::Ledger ledger_{1 << 30};
  Store store_{{ledger_, "sync"}};
};

TEST_F(StoreTest, ItsTablesAndBlocksAreInTheLedgerAndSurviveANewPlan) {
  EXPECT_GE(ledger_.Held("sync", Tag::kPlan), 4 * (kTableBytesPerBlock + kTableBytesPerSourcePiece));
  ASSERT_OK(store_.Reserve(Tag::kStore, Need::kCopy));
  EXPECT_EQ(ledger_.Held("sync", Tag::kStore), model_.list().bytes());
  const std::shared_ptr<BlockCopies> copies = store_.blocks()->Holding(model_.list()[1])->copies;
  ASSERT_OK(store_.Replan(TestModel(2).sources()));
  EXPECT_TRUE(store_.blocks()->Holding(model_.list()[1])->copies == copies);
  EXPECT_TRUE(store_.blocks()->Holding(model_.list()[2]) == nullptr);
  store_.Release();
  ASSERT_OK(store_.Replan({}));
  EXPECT_EQ(ledger_.Held("sync"), 0);
}

TEST_F(StoreTest, ARefusalNamesTheWholeSizeAndGrantsNothing) {
  ledger_.SetLimit("sync", model_.list().bytes());
  EXPECT_TRUE(Says(store_.Reserve(Tag::kStore, Need::kCopy), "the trainer's snapshot needs 32"));
  EXPECT_EQ(ledger_.Held("sync", Tag::kStore), 0);
}

TEST_F(StoreTest, APlanWhosePiecesLieOutsideTheirBlocksIsRefused) {
  auto plans = model_.sources();
  plans[kTestMember].set_pieces(TestModel(4, 5000).list().Pack());
  EXPECT_TRUE(Says(store_.Replan(plans), "outside its block"));
  plans = model_.sources();
  plans[kTestMember].set_piece_counts(3, 2);
  EXPECT_FALSE(store_.Replan(plans).ok());
}

TEST_F(StoreTest, KeepsOneCopyForAPinnedVersionHoweverManyFollow) {
  ASSERT_OK(store_.Reserve(Tag::kStore, Need::kCopy));
  EXPECT_EQ(Overwrite(1), 0);
  store_.Pin({1}, 0);
  for (const uint64_t version : {2, 3, 4}) EXPECT_EQ(Overwrite(version), 1);
  EXPECT_FALSE(Grants(limit_ - ledger_.Held("sync") + 1, Need::kCopy));
  store_.Pin({}, 0);
  EXPECT_EQ(ledger_.Held("sync", Tag::kStaging), 0);
}

TEST_F(StoreTest, ASpareYieldsToACopyAndTheBlocksOnlyToARequiredGrant) {
  const int64_t room = limit_ - ledger_.Held("sync");
  ASSERT_OK(store_.Reserve(Tag::kStore, Need::kCopy));
  Overwrite(1);
  store_.Pin({}, /*spare=*/1);
  EXPECT_EQ(Overwrite(2), 1);
  EXPECT_TRUE(Grants(room - model_.list().bytes(), Need::kCopy));
  EXPECT_FALSE(Grants(room, Need::kRequired));
  store_.SetEvictable(true);
  EXPECT_FALSE(Grants(room, Need::kCopy));
  EXPECT_TRUE(Grants(room, Need::kRequired));
}

}  // namespace
}  // namespace weightsync::store
