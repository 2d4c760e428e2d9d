#include "agent/node/fallback_reasons.h"

#include <gtest/gtest.h>

namespace weightsync::node {
namespace {

TEST(FallbackReasons, ARanksComesFirstAndAPeersLapsesAfterAVersionWithoutIt) {
  FallbackReasons reasons;
  reasons.OfPeer("node", Unavailable("no link."), 5);
  reasons.OfRank(1, "no window.");
  EXPECT_EQ(reasons.First(5), "no window.");
  reasons.OfRank(1, "");
  EXPECT_EQ(reasons.First(6), "Bytes from the agent at node do not come by NCCL: no link.");
  EXPECT_EQ(reasons.First(7), "");
  reasons.OfPeer("node", absl::OkStatus(), 5);
  EXPECT_EQ(reasons.First(5), "");
}

}  // namespace
}  // namespace weightsync::node
