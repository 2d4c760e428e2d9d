#include "agent/sync/link_gauge.h"

#include <gtest/gtest.h>

namespace weightsync {
namespace {

constexpr int64_t kParcel = 1 << 20;

// Returns when the last parcel has gone.
Time SendParcels(LinkGauge& gauge, Time now, int parcels, Duration each, Duration between = {}) {
  for (int i = 0; i < parcels; ++i, now += each + between) gauge.Note(kParcel, now, now + each);
  return now;
}

TEST(LinkGaugeTest, FollowsTheLinkUpAndDown) {
  using std::chrono::milliseconds;
  LinkGauge gauge(2, 0);
  Time now = SendParcels(gauge, Time(), 63, milliseconds(1));
  EXPECT_EQ(gauge.rate(), 0);
  now = SendParcels(gauge, now, 1, milliseconds(1));
  EXPECT_NEAR(gauge.rate(), 1000 * kParcel, 1);
  SendParcels(gauge, now + std::chrono::seconds(1), 64, milliseconds(500));
  EXPECT_NEAR(gauge.rate(), 2 * kParcel, 1);
}

TEST(LinkGaugeTest, ParcelsThatOnlyFillABufferShowNoFastLink) {
  using std::chrono::microseconds;
  LinkGauge gauge(2, 0);
  const Time now = SendParcels(gauge, Time(), 200, microseconds(1), std::chrono::seconds(1));
  EXPECT_EQ(gauge.rate(), 0);
  SendParcels(gauge, now, 200, microseconds(1), microseconds(9999));
  EXPECT_NEAR(gauge.rate(), 100 * kParcel, kParcel);
}

TEST(LinkGaugeTest, AFasterLinkOrFewerThreadsLowerTheLimit) {
  constexpr int64_t kElements = 1'000'000;
  const LinkGauge one(1, 0);
  EXPECT_EQ(one.MostChanges(kElements, 2, 0), kElements / 2);
  EXPECT_EQ(one.MostChanges(kElements, 2, 125'000'000), kElements / 2);
  const int64_t fast = one.MostChanges(kElements, 2, 50'000'000'000);
  EXPECT_LT(fast, kElements / 100);
  EXPECT_GT(LinkGauge(8, 0).MostChanges(kElements, 2, 50'000'000'000), 7 * fast);
  EXPECT_NEAR(one.MostChanges(kElements, 4, 50'000'000'000), 2 * fast, 1);
}

}  // namespace
}  // namespace weightsync
