#include "agent/distribute/manifest_cache.h"

#include "tests/agent/nodes.h"

namespace weightsync::distribute {
namespace {

using ManifestCacheTest = NodesTest;

TEST_F(ManifestCacheTest, RanksShareAListAndTheLedgerCountsItWhileItIsHeld) {
  ManifestCache& cache = node_.parts.manifests;
  const pb::EnginePlan::Part& part = model_.engine_plan().parts(0);
  std::shared_ptr<const PieceList> list = cache.ListOf(part).value();
  EXPECT_TRUE(cache.ListOf(part).value() == list);
  EXPECT_EQ(node_.ledger.Held("sync", Tag::kPlan), 4 * plan::kTableBytesPerListedPiece);
  list.reset();
  EXPECT_EQ(node_.ledger.Held("sync"), 0);
  node_.ledger.SetLimit("sync", 1);
  EXPECT_TRUE(absl::IsResourceExhausted(cache.ListOf(part).status()));
}

TEST_F(ManifestCacheTest, OnlyOneOfALanesReadersAsksAnotherNode) {
  SourceDouble source(model_);
  std::vector<std::jthread> readers(4);
  for (std::jthread& reader : readers) {
    reader = std::jthread([&] {
      Fetcher upstream({&source});
      CachedSource cached(node_.parts, &upstream);
      EXPECT_TRUE(ReaderDouble(model_, 0, 1).Describe(cached));
    });
  }
  readers.clear();
  EXPECT_EQ(source.calls, 1);
}

TEST_F(ManifestCacheTest, KeepsNeitherOldVersionsNorDeferredOnes) {
  ManifestCache& cache = node_.parts.manifests;
  for (const uint64_t version : {1, 2, 3}) {
    const std::shared_ptr<pb::Manifest> manifest = model_.Manifest(version);
    if (version == 3) manifest->clear_fingerprints();
    cache.Add(version, manifest);
  }
  cache.DropBefore(2);
  for (const uint64_t version : {1, 2, 3})
    EXPECT_EQ(cache.Find(version, model_.list()) != nullptr, version == 2);
}

}  // namespace
}  // namespace weightsync::distribute
