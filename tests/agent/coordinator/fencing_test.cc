#include "agent/coordinator/fencing.h"

#include "tests/agent/coordinator/group_double.h"

namespace weightsync::coordinator {
namespace {

class FencingTest : public testing::Test {
 protected:
  FencingTest() {
    for (const uint32_t rank : {0, 1}) fencing_.Admit(JoinOf(100 + rank, rank), 1 + rank);
  }

  static pb::Join JoinOf(uint64_t token, uint32_t rank, uint32_t world_size = 2) {
    pb::Join join;
    join.set_token(token);
    join.set_rank(rank);
    join.set_world_size(world_size);
    return join;
  }
  void Commit() { fencing_.NoteCommit(GroupOf({{{"a", {4}}}, {{"b", {4}}}}, post_.post)); }

  PostDouble post_;
  Fencing fencing_;
};

TEST_F(FencingTest, ANewRankRetiresTheOneInItsPlaceAndANewWorldSizeRetiresAll) {
  fencing_.Admit(JoinOf(7, 1), 3);
  EXPECT_TRUE(fencing_.Retired(101) && !fencing_.Retired(100));
  fencing_.Admit(JoinOf(8, 0, 1), 4);
  EXPECT_TRUE(fencing_.Retired(100) && fencing_.Retired(7) && !fencing_.Retired(8));
}

TEST_F(FencingTest, ARivalCountsOnlyIfItWasAdmittedLater) {
  EXPECT_TRUE(fencing_.HasRivalAfter(JoinOf(7, 1), 1));
  EXPECT_FALSE(fencing_.HasRivalAfter(JoinOf(7, 1), 2));
  EXPECT_FALSE(fencing_.HasRivalAfter(JoinOf(101, 1), 1));
}

TEST_F(FencingTest, ARankThatComesBackRetiresNobodyAndIsRetiredByACommitWithoutIt) {
  pb::Join back = JoinOf(7, 1);
  back.set_resumed(true);
  fencing_.Admit(back, 3);
  EXPECT_FALSE(fencing_.Retired(101) || fencing_.Retired(7));
  Commit();
  EXPECT_TRUE(fencing_.Retired(7) && !fencing_.Retired(101));
}

TEST_F(FencingTest, TheNextCoordinatorLearnsWhoWasRetiredAndWhoCommitted) {
  fencing_.Admit(JoinOf(7, 1), 3);
  Commit();
  pb::CommitRecord record;
  record.set_version(1);
  fencing_.AddTo(record);
  Fencing next;
  next.Learn(record);
  EXPECT_TRUE(next.Retired(7) && !next.Retired(100));
  next.Admit(JoinOf(8, 0), 1);
  EXPECT_TRUE(next.Retired(100));
}

TEST_F(FencingTest, ACommitCarriesOnlyTheLatestOfManyRetiredRanks) {
  for (uint64_t token = 1000; token <= 4000; ++token) fencing_.Admit(JoinOf(token, 0), token);
  pb::CommitRecord record;
  fencing_.AddTo(record);
  EXPECT_EQ(record.retired_size(), 2048);
  EXPECT_TRUE(fencing_.Retired(3999) && !fencing_.Retired(100));
}

}  // namespace
}  // namespace weightsync::coordinator
