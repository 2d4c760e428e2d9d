#include "agent/audit/engine.h"
#include "tests/agent/nodes.h"

namespace weightsync::audit {
namespace {

using VerifierTest = NodesTest;

TEST_F(VerifierTest, OnlyAReadSinceTheEngineLastRanProvesAnything) {
  const RankMemory& memory = trainer_.rank.memory;
  const Piece piece = model_.list()[1];
  Verifier verifier;
  verifier.Reset(2);
  verifier.Assume(1, 123);
  EXPECT_TRUE(verifier.held(1) == 123 && !verifier.proven(1));
  Pass pass(memory.pump, LongWait());
  ASSERT_OK(pass.Add(verifier.Read(1, piece, memory.RegionOf(1, piece.box).value())));
  EXPECT_FALSE(verifier.held(1));
  ASSERT_OK(pass.Finish());
  EXPECT_TRUE(verifier.held(1) == model_.Fingerprint(1, 0) && verifier.proven(1));
  verifier.Age();
  EXPECT_TRUE(verifier.held(1) && !verifier.proven(1) && !verifier.held(0));
}

}  // namespace
}  // namespace weightsync::audit
