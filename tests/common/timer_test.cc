#include "common/timer.h"

#include <gtest/gtest.h>

#include <atomic>

#include "common/queue.h"

namespace weightsync {
namespace {

using namespace std::chrono_literals;

TEST(Timer, RunsATaskAgainAndAgainAndNeverEarly) {
  Queue<Time> runs;
  Timer timer;
  Time last = Clock::now();
  const auto task = timer.Every(5ms, [&] { runs.Push(Clock::now()); });
  for (int i = 0; i < 3; ++i) {
    const Time next = runs.Pop(Clock::now() + 10s).value_or(Time());
    EXPECT_GE(next - std::exchange(last, next), 5ms);
  }
}

TEST(Timer, ATaskThatIsDueSoonerOvertakes) {
  Queue<char> runs;
  Timer timer;
  const auto slow = timer.Every(1h, [&] { runs.Push('s'); });
  std::this_thread::sleep_for(5ms);  // The timer is now asleep for the hour.
  const auto quick = timer.Every(1ms, [&] { runs.Push('q'); });
  EXPECT_EQ(runs.Pop(Clock::now() + 10s), 'q');
}

TEST(Timer, DroppingATaskWaitsForItsRunAndEndsIt) {
  Queue<bool> begun;
  std::atomic<int> running = 0;
  Timer timer;
  std::shared_ptr<const void> task = timer.Every(1ms, [&] {
    ++running;
    begun.Push(true);
    std::this_thread::sleep_for(20ms);
    --running;
  });
  ASSERT_TRUE(begun.Pop(Clock::now() + 10s));
  task.reset();
  EXPECT_EQ(running, 0);
  while (begun.Pop(Clock::now())) continue;
  EXPECT_EQ(begun.Pop(Clock::now() + 30ms), std::nullopt);
}

}  // namespace
}  // namespace weightsync
