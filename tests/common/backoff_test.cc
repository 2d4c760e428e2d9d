#include "common/backoff.h"

#include <gmock/gmock.h>

#include <set>
#include <thread>

namespace weightsync {
namespace {

using namespace std::chrono_literals;

auto IsJittered(Duration least) { return testing::AllOf(testing::Ge(least), testing::Le(least * 3 / 2)); }

TEST(Backoff, DoublesUpToTheLongestWaitHoweverOftenItFails) {
  Backoff backoff;
  for (const Duration least : {1h, 2h, 4h}) EXPECT_THAT(backoff.Fail(1h, 5h), IsJittered(least));
  for (int i = 0; i < 100; ++i) ASSERT_THAT(backoff.Fail(1h, 5h), IsJittered(5h));
}

TEST(Backoff, WaitsFromAFailureUntilItIsReset) {
  Backoff backoff;
  EXPECT_FALSE(backoff.waiting());
  backoff.Fail(1h, 8h);
  backoff.Fail(1h, 8h);
  EXPECT_TRUE(backoff.waiting());
  backoff.Reset();
  EXPECT_FALSE(backoff.waiting());
  EXPECT_THAT(backoff.Fail(1h, 8h), IsJittered(1h));
}

TEST(Backoff, StopsWaitingByItself) {
  Backoff backoff;
  std::this_thread::sleep_for(backoff.Fail(1ms, 1ms));
  EXPECT_FALSE(backoff.waiting());
}

TEST(Backoff, SpreadsRetriesOut) {
  std::set<Duration> waits;
  for (int i = 0; i < 10; ++i) waits.insert(Backoff().Fail(1s, 1s));
  EXPECT_GT(waits.size(), 1);
}

}  // namespace
}  // namespace weightsync
