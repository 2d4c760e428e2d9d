#include <gmock/gmock.h>

#include "agent/memory/arena.h"

namespace weightsync {
namespace {

using testing::HasSubstr;

TEST(Ledger, HoldsEachSyncToItsOwnLimitAndAllToTheAgents) {
  Ledger ledger(100);
  ledger.SetLimit("a", 60);
  Grant first = ledger.Acquire("a", Tag::kStore, "snapshot", 50).value();
  EXPECT_THAT(
      std::string(ledger.Acquire("a", Tag::kWindow, "rank", 11).status().message()),
      HasSubstr("rank needs 11 B of host memory (window), which would pass spec.hostMemory.limit, 60 B. "
                "Holders: snapshot (store, 50 B)."));
  const Grant second = ledger.Acquire("b", Tag::kStore, "snapshot", 45).value();
  EXPECT_EQ(ledger.Headroom("a"), 5);
  EXPECT_THAT(std::string(ledger.Acquire("a", Tag::kWindow, "rank", 6).status().message()),
              testing::AllOf(HasSubstr("--memory-limit"), HasSubstr("snapshot of sync \"b\" (store, 45 B)")));
  first.reset();
  EXPECT_EQ(ledger.Held("a", Tag::kStore), 0);
  EXPECT_EQ(ledger.Held("b", Tag::kStore), 45);
  EXPECT_EQ(ledger.Headroom("a"), 55);
}

TEST(Carver, AnArenaLastsAsLongAsAnyOfItsBytes) {
  constexpr int64_t kArena = 1 << 16;
  Ledger ledger(kArena);
  Bytes kept;
  {
    Carver carver({ledger, "a"}, Tag::kStaging, "test");
    const Bytes first = carver.Allocate(1, kArena).value();
    kept = carver.Allocate(1, kArena).value();
    EXPECT_EQ(kept.get() - first.get(), kAlignment);
    EXPECT_TRUE(absl::IsResourceExhausted(carver.Allocate(kArena, kArena).status()));
  }
  *kept = std::byte{1};
  EXPECT_EQ(ledger.Held("a", Tag::kStaging), kArena);
  kept.reset();
  EXPECT_EQ(ledger.Held("a", Tag::kStaging), 0);
}

}  // namespace
}  // namespace weightsync
