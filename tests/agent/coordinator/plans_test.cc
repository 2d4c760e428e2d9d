#include "agent/coordinator/plans.h"

#include "tests/agent/coordinator/group_double.h"

namespace weightsync::coordinator {
namespace {

class PlansTest : public testing::Test {
 protected:
  std::set<uint64_t> Served() {
    const auto served = plans_.Serve(whole_).value();
    std::set<uint64_t> layouts;
    for (const auto& [layout, plan] : served) layouts.insert(layout);
    return layouts;
  }

  PostDouble post_;
  const RankGroup whole_ = GroupOf({{{"w", {4}}}}, post_.post);
  const RankGroup halves_ = GroupOf({{{"w", {4}, {{0}, {2}}}}, {{"w", {4}, {{2}, {2}}}}}, post_.post);
  Plans plans_{whole_, Spec(), 1, /*may_share=*/true};
};

TEST_F(PlansTest, ReplicasOfOneLayoutShareAPlan) {
  const plan::ReplicaPlan* const first = plans_.For(whole_).value();
  EXPECT_NE(plans_.For(halves_).value(), first);
  EXPECT_EQ(plans_.For(GroupOf({{{"w", {4}}}}, post_.post)).value(), first);
}

TEST_F(PlansTest, ARefusedLayoutIsNamedAndNotServed) {
  const absl::Status refusal = plans_.For(GroupOf({{{"w", {4}}, {"extra", {4}}}}, post_.post)).status();
  EXPECT_THAT(std::string(refusal.message()),
              testing::AllOf(testing::StartsWith("the group "), testing::HasSubstr("extra")));
  EXPECT_TRUE(Served().empty());
}

TEST_F(PlansTest, AGroupKeepsItsPlansUntilItHasReplicasOfAnotherLayout) {
  ASSERT_TRUE(plans_.For(halves_).ok());
  plans_.KeepOnly({{"g", {halves_.layout_hash()}}}, {});
  plans_.KeepOnly({}, {});
  EXPECT_THAT(Served(), testing::ElementsAre(halves_.layout_hash()));
  ASSERT_TRUE(plans_.For(whole_).ok());
  plans_.KeepOnly({{"g", {whole_.layout_hash()}}}, {});
  EXPECT_THAT(Served(), testing::ElementsAre(whole_.layout_hash()));
}

}  // namespace
}  // namespace weightsync::coordinator
