#include "agent/update/offload_cache.h"

#include <gtest/gtest.h>

namespace weightsync::update {
namespace {

TEST(OffloadCache, EqualCopiesAreOneForAsLongAsSomeRankHoldsIt) {
  OffloadCache cache;
  std::shared_ptr<OffloadCache::Item> item = cache.Get(1, false);
  item->store(std::make_shared<audit::Snapshot>());
  EXPECT_TRUE(cache.Get(1, false) == item);
  EXPECT_TRUE(cache.Get(2, false) != item);
  item.reset();
  EXPECT_TRUE(cache.Get(1, false)->load() == nullptr);
}

TEST(OffloadCache, AVersionEmptiesOnlyTheCopiesThatWereKeptUntilThen) {
  OffloadCache cache;
  const std::array items = {cache.Get(1, false), cache.Get(1, /*until_version=*/true)};
  for (const auto& item : items) item->store(std::make_shared<audit::Snapshot>());
  cache.NoteVersion();
  EXPECT_TRUE(items[0]->load() != nullptr);
  EXPECT_TRUE(items[1]->load() == nullptr);
}

}  // namespace
}  // namespace weightsync::update
