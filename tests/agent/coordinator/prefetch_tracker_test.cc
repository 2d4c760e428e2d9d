#include "agent/coordinator/prefetch_tracker.h"

#include "tests/agent/coordinator/group_double.h"

namespace weightsync::coordinator {
namespace {

TEST(PrefetchTracker, AsksOnlyFollowingNodesThatAreBehindAndNotAtEveryCall) {
  PostDouble post;
  RankGroup group = GroupOf({{{"a", {4}}}, {{"b", {4}}}, {{"c", {4}}}}, post.post);
  for (const uint32_t rank : {0, 1}) group.members().at(rank).following = true;
  PrefetchTracker tracker(post.post);
  EXPECT_FALSE(tracker.Done(group, 5, Time()));
  EXPECT_FALSE(tracker.Done(group, 5, Time()));
  EXPECT_THAT(post.TakeConnections(), testing::ElementsAre(0, 1));

  const Time later = Time() + std::chrono::seconds(1);
  tracker.Note(0, 5);
  tracker.Note(1, 4);
  EXPECT_FALSE(tracker.Done(group, 5, later));
  EXPECT_THAT(post.TakeConnections(), testing::ElementsAre(1));
  tracker.Note(1, 6);
  EXPECT_TRUE(tracker.Done(group, 5, later));
  tracker.Forget(0);
  EXPECT_FALSE(tracker.Done(group, 5, later));
}

}  // namespace
}  // namespace weightsync::coordinator
