#include <gmock/gmock.h>

#include <random>

#include "agent/memory/arena.h"

namespace weightsync::memory {
namespace {

using testing::HasSubstr;

// A cache, or with Need::kCopy a copy of the model, which only a required grant may evict.
class CacheDouble final : public Evictable {
 public:
  CacheDouble(Ledger& ledger, const std::string& sync, int entries, Need need = Need::kCache)
      : account_{ledger, sync, need}, offer_(ledger.Offer(sync, *this)) {
    Grow(entries);
  }

  // As far as the ledger lets it.
  void Grow(int entries) {
    for (int i = 0; i < entries; ++i) {
      if (auto grant = account_.Acquire(Tag::kStaging, "deltas", kEntry); grant.ok())
        grants.push_back(*grant);
    }
  }
  int64_t EvictableBytes(Need need) const override {
    return need > account_.need ? kEntry * std::ssize(grants) : 0;
  }
  bool Evict(Need need) override {
    if (EvictableBytes(need) == 0) return false;
    grants.pop_back();
    return true;
  }

  static constexpr int64_t kEntry = 100;
  std::vector<Grant> grants;

 private:
  const Account account_;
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
  EXPECT_FALSE(ledger.Acquire("a", Tag::kStaging, "a cache", 100, Need::kCache).ok());
  EXPECT_EQ(std::pair(own.grants.size(), other.grants.size()), std::pair(size_t{5}, size_t{7}));
  EXPECT_TRUE(ledger.Acquire("a", Tag::kStore, "some", 150).ok());
  EXPECT_EQ(std::pair(own.grants.size(), other.grants.size()), std::pair(size_t{3}, size_t{7}));
  EXPECT_TRUE(ledger.Acquire("a", Tag::kStore, "most", 700).ok());
  EXPECT_EQ(std::pair(own.grants.size(), other.grants.size()), std::pair(size_t{0}, size_t{5}));
}

TEST(Ledger, CachesYieldBeforeCopiesAndCopiesOnlyToWhatIsRequired) {
  Ledger ledger(1 << 30);
  ledger.SetLimit("a", 1000);
  CacheDouble copy(ledger, "a", 6, Need::kCopy);
  CacheDouble cache(ledger, "a", 4);
  EXPECT_FALSE(ledger.Acquire("a", Tag::kStaging, "a relay", 100, Need::kRelay).ok());
  EXPECT_FALSE(ledger.Acquire("a", Tag::kStore, "another copy", 401, Need::kCopy).ok());
  EXPECT_EQ(cache.grants.size(), 4);
  EXPECT_TRUE(ledger.Acquire("a", Tag::kStore, "another copy", 100, Need::kCopy).ok());
  EXPECT_TRUE(ledger.Acquire("a", Tag::kWindow, "a rank", 400).ok());
  EXPECT_EQ(cache.grants.size(), 0);
  EXPECT_EQ(copy.grants.size(), 6);
  EXPECT_TRUE(ledger.Acquire("a", Tag::kWindow, "a rank", 500).ok());
  EXPECT_EQ(copy.grants.size(), 5);
  EXPECT_THAT(ledger.Refusal("a"), HasSubstr("gave up a copy of the weights, as a rank needed 500 B"));
}

TEST(Ledger, WhatIsSetAsideIsForRelaysAndRequiredGrants) {
  Ledger ledger(1 << 30);
  ledger.SetLimit("a", 1000);
  ledger.SetAside("a", 300);
  for (const Need need : {Need::kCache, Need::kCopy}) EXPECT_EQ(ledger.Headroom("a", Tag::kStore, need), 700);
  for (const Need need : {Need::kRelay, Need::kRequired})
    EXPECT_EQ(ledger.Headroom("a", Tag::kStore, need), 1000);
  EXPECT_THAT(RefusalOf(ledger.Acquire("a", Tag::kStore, "a copy", 701, Need::kCopy)),
              HasSubstr("less 300 B"));
  const CacheDouble cache(ledger, "a", 2);
  EXPECT_EQ(ledger.CacheRoom("a"), 700);
}

TEST(Ledger, MemoryInUseIsCountedPastTheLimitAndIsPressureForOneWholeVersion) {
  Ledger ledger(1 << 30);
  ledger.SetLimit("a", 1000);
  EXPECT_TRUE(ledger.Acquire("a", Tag::kPlan, "a table", 1500, Need::kInUse).ok());
  EXPECT_EQ(ledger.Peak("a"), 1500);
  ledger.AgeRefusal("a");
  EXPECT_THAT(ledger.Refusal("a"), HasSubstr("a table needs"));
  ledger.AgeRefusal("a");
  EXPECT_EQ(ledger.Refusal("a"), "");
}

// Whether a seeded job gets all that it requires, while its caches and copies take whatever they can.
bool Succeeds(int seed, int64_t sync_limit, int64_t agent_limit) {
  std::mt19937 random(seed);
  Ledger ledger(agent_limit);
  ledger.SetLimit("a", sync_limit);
  ledger.SetAside("a", random() % 500);
  CacheDouble optional[] = {
      {ledger, "a", 0}, {ledger, "a", 0, Need::kRelay}, {ledger, "a", 0, Need::kCopy}, {ledger, "b", 0}};
  Grant required[4];
  for (int step = 0; step < 12; ++step) {
    CacheDouble& cache = optional[random() % std::size(optional)];
    cache.Grow(static_cast<int>(random() % 12));
    Grant& held = required[random() % std::size(required)] = nullptr;
    const absl::StatusOr<Grant> grant = ledger.Acquire("a", Tag::kStore, "a call", 1 + random() % 700);
    if (!grant.ok()) return false;
    held = *grant;
  }
  return true;
}

TEST(Ledger, RaisingEitherLimitNeverFailsARequiredGrant) {
  for (int seed = 0; seed < 30; ++seed) {
    for (const bool of_sync : {true, false}) {
      std::vector<bool> results;
      for (int64_t limit = 0; limit < 4000; limit += 130)
        results.push_back(of_sync ? Succeeds(seed, limit, 1 << 30) : Succeeds(seed, 1 << 30, limit));
      ASSERT_TRUE(!results.front() && results.back() && std::is_sorted(results.begin(), results.end()))
          << seed;
    }
  }
}

TEST(Charge, FollowsItsTableUpAndDown) {
  Ledger ledger(1 << 30);
  ledger.SetLimit("a", 1 << 20);
  Charge charge({ledger, "a"}, "a table");
  for (const int64_t bytes : {1, 5000, 100'000, 100'001, 5000}) {
    ASSERT_TRUE(charge.Set(bytes).ok());
    EXPECT_GE(ledger.Held("a", Tag::kPlan), bytes);
    EXPECT_LE(ledger.Held("a", Tag::kPlan), bytes + bytes / 8 + 4096);
  }
  EXPECT_TRUE(absl::IsResourceExhausted(charge.Set(2 << 20)));
  ASSERT_TRUE(charge.Set(0).ok());
  EXPECT_EQ(ledger.Held("a"), 0);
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
}  // namespace weightsync::memory
