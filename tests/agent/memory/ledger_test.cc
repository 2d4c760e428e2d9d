#include <gmock/gmock.h>

#include "agent/memory/arena.h"

namespace weightsync {
namespace {

using testing::HasSubstr;

class CacheDouble final : public Evictable {
 public:
  CacheDouble(Ledger& ledger, const std::string& sync, int entries) : offer_(ledger.Offer(sync, *this)) {
    for (int i = 0; i < entries; ++i)
      grants.push_back(ledger.Acquire(sync, Tag::kStaging, "deltas", kEntry, Evict::kNothing).value());
  }

  int64_t evictable_bytes() const override { return kEntry * std::ssize(grants); }
  bool EvictOldest() override {
    if (grants.empty()) return false;
    grants.pop_back();
    return true;
  }

  static constexpr int64_t kEntry = 100;
  std::vector<Grant> grants;

 private:
  std::shared_ptr<const void> offer_;
};

std::string RefusalOf(const absl::StatusOr<Grant>& grant) { return std::string(grant.status().message()); }

TEST(Ledger, HoldsEachSyncToItsOwnLimitAndAllToTheAgents) {
  Ledger ledger(1000);
  ledger.SetLimit("a", 600);
  Grant first = ledger.Acquire("a", Tag::kStore, "snapshot", 500).value();
  EXPECT_THAT(RefusalOf(ledger.Acquire("a", Tag::kWindow, "rank", 101)),
              HasSubstr("rank needs 101 B of host memory (window), which would pass spec.hostMemory.limit, "
                        "600 B. Holders: snapshot (store, 500 B)."));
  const Grant second = ledger.Acquire("b", Tag::kStore, "snapshot", 245).value();
  EXPECT_EQ(ledger.Headroom("a"), 5);
  EXPECT_THAT(RefusalOf(ledger.Acquire("a", Tag::kStore, "more", 6)),
              testing::AllOf(HasSubstr("--memory-limit, 1000 B, with 250 B set aside for windows"),
                             HasSubstr("snapshot of sync \"b\" (store, 245 B)")));
  first.reset();
  EXPECT_EQ(ledger.Held("a", Tag::kStore), 0);
  EXPECT_EQ(ledger.Held("b", Tag::kStore), 245);
  EXPECT_EQ(ledger.Headroom("a"), 505);
}

TEST(Ledger, NoKindOfGrantTakesTheRoomForAnotherSyncsWindows) {
  for (Tag tag : kTags) {
    Ledger ledger(1200);
    for (const char* sync : {"greedy", "idle"}) ledger.SetLimit(sync, std::nullopt);
    std::vector<Grant> grants;
    for (auto grant = ledger.Acquire("greedy", tag, "it", 1); grant.ok();
         grant = ledger.Acquire("greedy", tag, "it", 1))
      grants.push_back(*grant);
    const absl::StatusOr<Grant> window = ledger.Acquire("idle", Tag::kWindow, "rank", 100);
    EXPECT_TRUE(window.ok()) << ToString(tag);
    ledger.SetLimit("new", std::nullopt);
    EXPECT_TRUE(ledger.Acquire("new", Tag::kWindow, "rank", 100).ok()) << ToString(tag);
  }
}

TEST(Ledger, EvictsAsLittleAsHelpsAndItsOwnFirst) {
  Ledger ledger(1600);
  ledger.SetLimit("a", 1000);
  CacheDouble other(ledger, "b", 7);
  CacheDouble own(ledger, "a", 5);
  EXPECT_FALSE(ledger.Acquire("a", Tag::kStore, "too much", 1001).ok());
  EXPECT_FALSE(ledger.Acquire("a", Tag::kStaging, "a cache", 100, Evict::kNothing).ok());
  EXPECT_EQ(std::pair(own.grants.size(), other.grants.size()), std::pair(size_t{5}, size_t{7}));
  EXPECT_TRUE(ledger.Acquire("a", Tag::kStore, "some", 150).ok());
  EXPECT_EQ(std::pair(own.grants.size(), other.grants.size()), std::pair(size_t{3}, size_t{7}));
  EXPECT_TRUE(ledger.Acquire("a", Tag::kStore, "most", 700).ok());
  EXPECT_EQ(std::pair(own.grants.size(), other.grants.size()), std::pair(size_t{0}, size_t{5}));
}

TEST(Carver, AnArenaLastsAsLongAsAnyOfItsBytes) {
  constexpr int64_t kArena = 1 << 16;
  Ledger ledger(2 * kArena);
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
