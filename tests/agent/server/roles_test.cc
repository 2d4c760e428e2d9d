#include "agent/server/roles.h"

#include <gmock/gmock.h>

#include <thread>

namespace weightsync::server {
namespace {

// Pod "engine" may join these groups of sync "ns/a".
pb::Configuration WithGroups(const std::vector<std::string>& groups) {
  pb::Configuration configuration;
  configuration.set_node("node:1");
  pb::PodRoles& roles = (*(*configuration.mutable_syncs())["ns/a"].mutable_pods())["engine-uid"];
  for (const std::string& group : groups) roles.add_groups(group);
  return configuration;
}

class RolesTest : public testing::Test {
 protected:
  RolesTest() {
    join_.set_sync("ns/a");
    join_.set_role(pb::Join::ENGINE);
  }

  const PodIdentity pod_{"ns", "engine", "engine-uid"};
  pb::Join join_;
  Roles roles_;
};

TEST_F(RolesTest, FillsInThePodAndItsOnlyGroup) {
  roles_.Set(WithGroups({"actors"}));
  ASSERT_EQ(roles_.Take(pod_, join_).status(), absl::OkStatus());
  EXPECT_EQ(join_.pod(), "engine-uid");
  EXPECT_EQ(join_.group(), "actors");
}

TEST_F(RolesTest, RevokesAClaimOnlyWhenItsGroupIsTakenAway) {
  roles_.Set(WithGroups({"actors"}));
  const std::shared_ptr<RoleGrant> claim = roles_.Take(pod_, join_).value();
  roles_.Set(WithGroups({"actors", "judges"}));
  EXPECT_EQ(claim->revoked.status(), absl::OkStatus());
  roles_.Set(WithGroups({"judges"}));
  EXPECT_THAT(std::string(claim->revoked.status().message()),
              testing::HasSubstr("only for group \"judges\""));
}

TEST_F(RolesTest, WaitsForAnOperatorThatIsSlowerThanThePod) {
  const std::jthread late([this] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    roles_.Set(WithGroups({"actors"}));
  });
  EXPECT_EQ(roles_.Take(pod_, join_).status(), absl::OkStatus());
}

TEST_F(RolesTest, RefusesAPodOfAnotherNamespace) {
  roles_.Set(WithGroups({"actors"}));
  EXPECT_THAT(std::string(roles_.Take({"other", "engine", "engine-uid"}, join_).status().message()),
              testing::HasSubstr("its own namespace"));
}

TEST_F(RolesTest, NamesTheSyncsThatARefusedPodMayJoin) {
  EXPECT_TRUE(absl::IsUnavailable(roles_.CheckAny(pod_, "ns/a")));
  roles_.Set(WithGroups({"actors"}));
  EXPECT_EQ(roles_.CheckAny(pod_, "ns/a"), absl::OkStatus());
  EXPECT_THAT(std::string(roles_.CheckAny(pod_, "ns/b").message()),
              testing::HasSubstr("It may join \"ns/a\""));
}

}  // namespace
}  // namespace weightsync::server
