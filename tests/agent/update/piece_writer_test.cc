#include "agent/update/piece_writer.h"

#include "tests/agent/engine.h"

namespace weightsync::update {
namespace {

class PieceWriterTest : public EngineTest {
 protected:
  using Sending = PieceWriter::Sending;

  // Returns what was missing.
  std::string Write(const std::vector<uint32_t>& pieces, Sending sending) {
    const PieceTable& table = updater_.table();
    Targets targets{{}, std::vector<bool>(table.size())};
    for (uint32_t i = 0; i < table.size(); ++i) targets.fingerprints.emplace_back(model_.Fingerprint(i, 1));
    DecodedDeltas decoded(node_.account, "the rank");
    decoded.Reset(table.size());
    const PieceWriter::Context context{services_, engine_, table, targets, decoded};
    PieceWriter writer(
        context, round_,
        {{1, kTestIncarnation}, kTestLane, Search::Reader::kTakesLoans, true, wait_, stats_.fetch});
    EXPECT_EQ(writer.Write(pieces, sending), absl::OkStatus());
    return writer.missing().value_or(pb::Applied::Missing()).what();
  }
};

TEST_F(PieceWriterTest, WritesOnlyThosePiecesAndProvesThemOnlyIfTheRoundVerifies) {
  EXPECT_EQ(Write({1}, Sending::kAsHeld), "");
  directive_.set_verify(false);
  EXPECT_EQ(Write({3}, Sending::kAsHeld), "");
  for (uint32_t i = 0; i < 4; ++i) EXPECT_TRUE(rank_.values[i] == model_.At(i, i % 2));
  EXPECT_TRUE(engine_.verifier.proven(1) && !engine_.verifier.proven(3));
  EXPECT_TRUE(engine_.verifier.held(3) == model_.Fingerprint(3, 1));
}

TEST_F(PieceWriterTest, ARepairIsNotFetchedThroughARelay) {
  PeerDouble relay(trainer_.server);
  network_["relay"] = &relay;
  node_.SetChain({"relay"});
  Write({0}, Sending::kRepair);
  EXPECT_TRUE(relay.queries == 0 && egress_.frames == 1);
  Write({1}, Sending::kWhole);
  EXPECT_GT(relay.queries, 0);
}

TEST_F(PieceWriterTest, NamesTheFirstPieceThatNoNodeHas) {
  trainer_.store.Release();
  EXPECT_EQ(Write({2, 3}, Sending::kAsHeld), "w1002[0:4096]");
  EXPECT_TRUE(Holds(0));
}

TEST_F(PieceWriterTest, WhatNoNodeHasComesFromTheCheckersSnapshotOnlyIfThatIsRight) {
  rank_.Set(0, model_.At(0, 1));
  const auto snapshot =
      audit::Snapshot::Take(node_.account, Tag::kOffload, "a snapshot", List(), rank_.memory.pump, wait_)
          .value();
  round_.rescue = snapshot.get();
  rank_.Set(0, model_.At(0, 9));
  trainer_.store.Release();
  EXPECT_EQ(Write({0, 1}, Sending::kWhole), "w1001[0:4096]");
  EXPECT_TRUE(rank_.values[0] == model_.At(0, 1));
  EXPECT_EQ(stats_.rescued_pieces, 1);
}

}  // namespace
}  // namespace weightsync::update
