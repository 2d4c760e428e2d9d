#include "agent/update/lookahead.h"

#include <gtest/gtest.h>

namespace weightsync::update {
namespace {

class LookaheadTest : public testing::Test {
 protected:
  LookaheadTest() {
    lookahead_.OnDue([this] { ++wakes_; });
  }

  void Update(uint64_t version) {
    lookahead_.BeginCall();
    lookahead_.EndCall(version);
  }
  // The version that was due, or zero.
  uint64_t Run(const std::function<void(Interrupt&)>& meanwhile = [](Interrupt&) {}) {
    uint64_t prepared = 0;
    lookahead_.Run([&](uint64_t version, Interrupt& interrupt) { prepared = version, meanwhile(interrupt); });
    return prepared;
  }

  Lookahead lookahead_;
  int wakes_ = 0;
};

TEST_F(LookaheadTest, ARankThatHoldsNothingHoldsUpNoTrainer) {
  lookahead_.NoteCommit(1);
  EXPECT_EQ(wakes_, 0);
  EXPECT_EQ(Run(), 0);
  EXPECT_EQ(lookahead_.Prepared(1), 1);
}

TEST_F(LookaheadTest, AVersionCountsOnlyOnceItHasBeenPreparedFor) {
  Update(1);
  lookahead_.NoteCommit(2);
  EXPECT_EQ(wakes_, 1);
  EXPECT_EQ(lookahead_.Prepared(2), 1);
  EXPECT_EQ(Run(), 2);
  EXPECT_EQ(lookahead_.Prepared(2), 2);
  EXPECT_EQ(Run(), 0);
}

TEST_F(LookaheadTest, ACallOrANewerVersionCutsItShort) {
  Update(1);
  lookahead_.NoteCommit(2);
  Run([&](Interrupt& interrupt) {
    lookahead_.NoteCommit(3);
    EXPECT_FALSE(interrupt.status().ok());
  });
  EXPECT_EQ(lookahead_.Prepared(3), 1);
  Run([&](Interrupt& interrupt) {
    lookahead_.BeginCall();
    EXPECT_FALSE(interrupt.status().ok());
  });
  lookahead_.NoteCommit(4);
  EXPECT_EQ(Run(), 0);
  lookahead_.EndCall(3);
  EXPECT_EQ(Run(), 4);
}

}  // namespace
}  // namespace weightsync::update
