#include <random>

#include "agent/window/region_numbers.h"
#include "agent/window/step.h"
#include "tests/agent/device/support.h"

namespace weightsync {
namespace {

Step StepOf(pb::Batch::Op op, int64_t bytes) {
  return {.op = op, .region = {0, {{0}, {bytes}}, {.name = "uint8", .width = 1}}};
}

TEST(Seating, NoStepSpoilsBytesThatAreStillNeeded) {
  std::mt19937 random(1);
  for (int batch = 0; batch < 500; ++batch) {
    Seating seating(/*has_device=*/false);
    std::vector<Seating::Seat> fills;
    std::vector<Seating::Seat> writes;
    for (int i = 0; i < 12; ++i) {
      const bool fill = random() % 2 == 0;
      const auto bytes = static_cast<int64_t>(1 + random() % 300);
      const Seating::Seat seat = seating.Next(StepOf(fill ? pb::Batch::FILL : pb::Batch::DRAIN, bytes));
      ASSERT_EQ(seat.offset % kAlignment, 0);
      ASSERT_GE(seat.end - seat.offset, bytes);
      const auto overlaps = [&](const Seating::Seat& other) {
        return seat.offset < other.end && other.offset < seat.end;
      };
      // The agent puts every write there before the batch, and looks at every fill after it.
      ASSERT_TRUE(std::ranges::none_of(fills, overlaps));
      ASSERT_TRUE(fill || std::ranges::none_of(writes, overlaps));
      (fill ? fills : writes).push_back(seat);
    }
  }
}

TEST(Seating, TwoBlocksAndTheirReadsShareASlotButNoStart) {
  Ledger ledger(256 * kMiB);
  const int64_t slot_bytes = CreateHostWindow({ledger, "sync"}, "rank", 2).value()->slot_bytes();
  Seating seating(/*has_device=*/false);
  for (int block = 0; block < 2; ++block) {
    const Seating::Seat write = seating.Next(StepOf(pb::Batch::DRAIN, kBlockBytes));
    const Seating::Seat read = seating.Next(StepOf(pb::Batch::FILL, kBlockBytes));
    EXPECT_NE(read.offset, write.offset);
    EXPECT_LE(std::max(read.end, write.end), slot_bytes);
  }
}

TEST(RegionNumbers, AreTheSameInAnyOrderUntilTheyAreCleared) {
  std::vector<Region> regions;
  for (const uint32_t shard : {0, 1}) {
    for (const int64_t first : {0, 4}) {
      for (const char* dtype : {"bfloat16", "float16"})
        regions.push_back({shard, {{first}, {4}}, {dtype, 2}});
    }
  }
  RegionNumbers numbers;
  for (int64_t i = 0; i < std::ssize(regions); ++i) EXPECT_EQ(numbers.Of(regions[i]), std::pair(i, true));
  std::mt19937 random(1);
  for (int turn = 0; turn < 200; ++turn) {
    const auto i = static_cast<int64_t>(random() % regions.size());
    EXPECT_EQ(numbers.Of(regions[i]), std::pair(i, false));
  }
  numbers.Clear();
  EXPECT_EQ(numbers.Of(regions.back()), std::pair(int64_t{0}, true));
}

}  // namespace
}  // namespace weightsync
