#include "agent/publish/bandwidth_gauge.h"

#include <gtest/gtest.h>

namespace weightsync::publish {
namespace {

constexpr int64_t kBatch = 1 << 20;

// Returns when the last batch has gone.
Time SendBatches(BandwidthGauge& gauge, Time now, int batches, Duration each, Duration between = {}) {
  for (int i = 0; i < batches; ++i, now += each + between) gauge.Note(kBatch, now, now + each);
  return now;
}

TEST(BandwidthGauge, FollowsTheLinkUpAndDown) {
  using std::chrono::milliseconds;
  BandwidthGauge gauge(2, 0);
  Time now = SendBatches(gauge, Time(), 63, milliseconds(1));
  EXPECT_EQ(gauge.rate(), 0);
  now = SendBatches(gauge, now, 1, milliseconds(1));
  EXPECT_NEAR(gauge.rate(), 1000 * kBatch, 1);
  SendBatches(gauge, now + std::chrono::seconds(1), 64, milliseconds(500));
  EXPECT_NEAR(gauge.rate(), 2 * kBatch, 1);
}

TEST(BandwidthGauge, BatchesThatOnlyFillABufferShowNoFastLink) {
  using std::chrono::microseconds;
  BandwidthGauge gauge(2, 0);
  const Time now = SendBatches(gauge, Time(), 200, microseconds(1), std::chrono::seconds(1));
  EXPECT_EQ(gauge.rate(), 0);
  SendBatches(gauge, now, 200, microseconds(1), microseconds(9999));
  EXPECT_NEAR(gauge.rate(), 100 * kBatch, kBatch);
}

TEST(BandwidthGauge, AFasterLinkOrFewerThreadsLowerTheLimit) {
  constexpr int64_t kElements = 1'000'000;
  const BandwidthGauge one(1, 0);
  EXPECT_EQ(one.MostChanges(kElements, 2, 0), kElements / 2);
  EXPECT_EQ(one.MostChanges(kElements, 2, 125'000'000), kElements / 2);
  const int64_t fast = one.MostChanges(kElements, 2, 50'000'000'000);
  EXPECT_LT(fast, kElements / 100);
  EXPECT_GT(BandwidthGauge(8, 0).MostChanges(kElements, 2, 50'000'000'000), 7 * fast);
  EXPECT_NEAR(one.MostChanges(kElements, 4, 50'000'000'000), 2 * fast, 1);
}

}  // namespace
}  // namespace weightsync::publish
