#include "agent/update/decoded_deltas.h"

#include "tests/agent/model.h"

namespace weightsync::update {
namespace {

class DecodedDeltasTest : public testing::Test {
 protected:
  DecodedDeltasTest() { decoded_.Reset(2); }

  // How many pieces it takes from version 1 to version 2.
  uint32_t Gives() {
    ReaderDouble reader(model_, 1, 2);
    EXPECT_TRUE(reader.Get({&decoded_}).ok());
    return reader.pieces;
  }

  const TestModel model_{2};
  memory::Ledger ledger_{1 << 30};
  DecodedDeltas decoded_{{ledger_, "sync"}, "the rank"};
};

TEST_F(DecodedDeltasTest, GivesADeltaAwayOnceAndKeepsNoWholePiece) {
  EXPECT_TRUE(decoded_.Add(0, {model_.Whole(0, 2)}));
  EXPECT_TRUE(decoded_.Add(1, {model_.Delta(1, 1, 2)}));
  EXPECT_EQ(Gives(), 1);
  EXPECT_EQ(Gives(), 0);
}

TEST_F(DecodedDeltasTest, YieldsAllItsMemoryAndThenTakesNoMore) {
  ledger_.SetLimit("sync", 1 << 20);
  EXPECT_TRUE(decoded_.Add(0, {model_.Delta(0, 1, 2)}));
  EXPECT_TRUE(ledger_.Acquire("sync", Tag::kStore, "a copy", 1 << 20, Need::kCopy).ok());
  EXPECT_FALSE(decoded_.Add(1, {model_.Delta(1, 1, 2)}));
  EXPECT_EQ(Gives(), 0);
}

}  // namespace
}  // namespace weightsync::update
