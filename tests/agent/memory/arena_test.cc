#include "agent/memory/arena.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "tests/fixture_folder.h"

namespace weightsync::memory {
namespace {

constexpr int64_t kArenaBytes = 1 << 20;

int64_t BytesOnFile(int descriptor) {
  struct stat status {};
  fstat(descriptor, &status);
  return status.st_blocks * S_BLKSIZE;
}

TEST(Carver, OnAFullNodeItHasRoomOnlyForWhatWouldBeGranted) {
  const FixtureFolder proc;
  proc.Write("meminfo", "MemTotal: 8388608 kB\nMemAvailable: 204800 kB\n");
  Ledger ledger(1 << 30, Cgroup(), Machine(proc.path() / "meminfo", std::nullopt));
  for (const Tag tag : {Tag::kStore, Tag::kStaging}) {
    Carver carver({ledger, "sync"}, tag, "owner");
    EXPECT_EQ(carver.HasRoom(kArenaBytes), tag == Tag::kStaging);
    EXPECT_EQ(carver.Allocate(kArenaBytes).ok(), tag == Tag::kStaging);
  }
}

TEST(SharedArena, ARankCanReadItAndNeitherWriteNorShrinkIt) {
  Ledger ledger(2 * kArenaBytes);
  const Bytes arena =
      MapArena({ledger, "sync"}, Tag::kStore, "store", kArenaBytes, Sharing::kReadOnly).value();
  arena.get()[5] = std::byte{7};
  const int file = SharedArenaOf(Bytes(arena, arena.get() + 100))->file.get();
  EXPECT_EQ(mmap(nullptr, kArenaBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), MAP_FAILED);
  EXPECT_NE(ftruncate(file, 0), 0);
  void* const mapped = mmap(nullptr, kArenaBytes, PROT_READ, MAP_SHARED, file, 0);
  ASSERT_NE(mapped, MAP_FAILED);
  EXPECT_EQ(static_cast<const std::byte*>(mapped)[5], std::byte{7});
  EXPECT_NE(mprotect(mapped, kArenaBytes, PROT_READ | PROT_WRITE), 0);
  munmap(mapped, kArenaBytes);
}

TEST(SharedArena, ItsPagesGoWithItsGrantThoughARankKeepsTheFile) {
  Ledger ledger(2 * kArenaBytes);
  Bytes arena = MapArena({ledger, "sync"}, Tag::kStore, "store", kArenaBytes, Sharing::kReadOnly).value();
  const Descriptor kept(dup(SharedArenaOf(arena)->file.get()));
  EXPECT_EQ(BytesOnFile(kept.get()), kArenaBytes);
  EXPECT_EQ(ledger.Held("sync"), kArenaBytes);
  arena.reset();
  EXPECT_EQ(BytesOnFile(kept.get()), 0);
  EXPECT_EQ(ledger.Held("sync"), 0);
}

TEST(Carver, StartsSmallAgainOnceItIsRetired) {
  Ledger ledger(1024 * kArenaBytes);
  Carver carver({ledger, "sync"}, Tag::kStaging, "frames");
  for (int i = 0; i < 300; ++i) ASSERT_TRUE(carver.Allocate(kArenaBytes).ok());
  EXPECT_GT(ledger.Held("sync"), 8 * kArenaBytes);
  carver.Retire();
  const absl::StatusOr<Bytes> one = carver.Allocate(kArenaBytes);
  EXPECT_EQ(ledger.Held("sync"), kArenaBytes);
}

TEST(SharedArena, APrivateArenaIsNone) {
  Ledger ledger(2 * kArenaBytes);
  EXPECT_EQ(SharedArenaOf(MapArena({ledger, "sync"}, Tag::kStaging, "frames", kArenaBytes).value()), nullptr);
}

}  // namespace
}  // namespace weightsync::memory
