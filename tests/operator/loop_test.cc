#include <gmock/gmock.h>

#include "common/queue.h"
#include "operator/loop/cache.h"
#include "operator/loop/work_queue.h"

namespace weightsync {
namespace {

using namespace std::chrono_literals;

TEST(WorkQueue, HandlesAKeyOnceAtATimeAndAgainIfItWasAddedMeanwhile) {
  Queue<std::string> begun;
  Queue<bool> may_end;
  WorkQueue queue;
  for (int i = 0; i < 3; ++i) queue.Add("a");
  queue.Start(3, [&](const std::string& key) {
    begun.Push(key);
    if (key == "a") may_end.Pop();
    return absl::OkStatus();
  });
  EXPECT_EQ(begun.Pop(), "a");
  for (const char* key : {"a", "a", "b"}) queue.Add(key);
  EXPECT_EQ(begun.Pop(), "b");
  EXPECT_EQ(begun.Pop(Clock::now() + 30ms), std::nullopt);
  may_end.Close();
  EXPECT_EQ(begun.Pop(), "a");
  EXPECT_EQ(begun.Pop(Clock::now() + 30ms), std::nullopt);
}

TEST(WorkQueue, BacksOffHoweverOftenAFailingKeyIsAdded) {
  Queue<Time> tried;
  WorkQueue queue;
  int failures = 3;
  queue.Start(2, [&](const std::string& key) {
    tried.Push(Clock::now());
    if (failures-- == 0) return absl::OkStatus();
    queue.Add(key);
    return absl::UnavailableError("");
  });
  queue.Add("a");
  Time last = tried.Pop().value_or(Time());
  for (const Duration least : {20ms, 40ms, 80ms}) {
    const Time next = tried.Pop().value_or(Time());
    EXPECT_GE(next - std::exchange(last, next), least);
  }
  EXPECT_EQ(tried.Pop(Clock::now() + 300ms), std::nullopt);
}

TEST(WorkQueue, AKeyThatIsDueSoonerOvertakes) {
  Queue<std::string> handled;
  WorkQueue queue;
  queue.Start(1, [&](const std::string& key) {
    handled.Push(key);
    return absl::OkStatus();
  });
  queue.Add("a", 1h);
  queue.Add("b", 5ms);
  EXPECT_EQ(handled.Pop(), "b");
  queue.Add("a");
  EXPECT_EQ(handled.Pop(), "a");
}

kube::Json PodJson(const std::string& name_space, const std::string& name, const std::string& uid) {
  return {{"metadata", {{"namespace", name_space}, {"name", name}, {"uid", uid}}}};
}

TEST(Cache, AListShowsOnlyWhenItEndsAndTellsWhatDiffers) {
  std::vector<std::string> told;
  Cache<Pod> cache([&](const auto& before, const auto& after) {
    told.push_back((before ? before->meta.uid : "") + ">" + (after ? after->meta.uid : ""));
  });
  for (const char* name : {"gone", "kept", "replaced"}) cache.Changed(PodJson("n", name, name), false);
  cache.Changed(PodJson("n", "kept", "kept"), false);
  EXPECT_EQ(std::exchange(told, {}).size(), 3);

  cache.BeginList();
  cache.Listed(PodJson("n", "of a list that failed", "x"));
  cache.BeginList();
  cache.Listed(PodJson("n", "kept", "kept"));
  cache.Listed(PodJson("n", "replaced", "anew"));
  cache.Listed(PodJson("n-2", "new", "new"));
  EXPECT_NE(cache.Find("n/gone"), nullptr);
  cache.EndList();
  EXPECT_THAT(told, testing::UnorderedElementsAre("gone>", "replaced>anew", ">new"));
  EXPECT_EQ(cache.In("n").size(), 2);
  EXPECT_EQ(cache.In("").size(), 3);
}

TEST(Cache, AWriteOfOursDoesNotBringADeletedObjectBack) {
  Cache<Pod> cache([](const auto&, const auto&) {});
  const kube::Json pod = PodJson("n", "a", "a");
  cache.Changed(pod, false);
  const Cache<Pod>::Object read = cache.Find("n/a");
  cache.Changed(pod, true);
  cache.Replace(read, pod);
  EXPECT_EQ(cache.size(), 0);
}

}  // namespace
}  // namespace weightsync
