#include "agent/server/configuration.h"

#include <gmock/gmock.h>
#include <google/protobuf/util/message_differencer.h>

#include <fstream>

#include "agent/server/saved_state.h"

namespace weightsync::server {
namespace {

constexpr char kFull[] = R"({"transfer": {"mode": "Full"}})";
constexpr char kUnknown[] = R"({"future": 1})";

pb::Configuration WithSync(const std::string& spec, const std::string& uid = "u") {
  pb::Configuration configuration;
  configuration.set_generation(5);
  configuration.set_node("node:1");
  pb::SyncConfiguration& sync = (*configuration.mutable_syncs())["a"];
  sync.set_spec(spec);
  sync.set_uid(uid);
  sync.set_coordinator("node:1");
  return configuration;
}

TEST(Resolve, ARefusedSpecLeavesTheLastGoodOneRunning) {
  pb::Configuration present = WithSync(kFull);
  for (int round = 0; round < 2; ++round) {
    const Resolved resolved = Resolve(present, WithSync(kUnknown)).value();
    EXPECT_EQ(resolved.specs.at("a").mode, Spec::Mode::kFull);
    EXPECT_THAT(resolved.refusals.at("a"), testing::HasSubstr("future"));
    present = resolved.configuration;
  }
  EXPECT_THAT(Resolve(present, WithSync(kUnknown, "another resource")).value().specs, testing::IsEmpty());
  EXPECT_EQ(Resolve(present, WithSync("{}")).value().configuration.syncs().at("a").running_spec(), "");
}

TEST(Resolve, AnEarlierLeaderIsRefused) {
  pb::Configuration old = WithSync("{}");
  old.set_generation(4);
  EXPECT_THAT(std::string(Resolve(WithSync("{}"), old).status().message()), testing::HasSubstr("older"));
}

TEST(Resolve, AMergeMayNotRenameTheNodeOfASyncThatItKeeps) {
  pb::Configuration merge = WithSync("{}");
  merge.clear_syncs();
  merge.set_merge(true);
  EXPECT_EQ(Resolve(WithSync("{}"), merge).value().specs.size(), 1);
  merge.set_node("alias:1");
  EXPECT_FALSE(Resolve(WithSync("{}"), merge).ok());
  merge.add_remove("a");
  EXPECT_EQ(Resolve(WithSync("{}"), merge).value().specs.size(), 0);
}

class SavedStateTest : public testing::Test {
 protected:
  ~SavedStateTest() override { std::filesystem::remove_all(folder_); }
  std::unique_ptr<SavedState> Open() const { return SavedState::Open(folder_).value(); }

  const std::filesystem::path folder_ = testing::TempDir() + "weightsync-state-" + std::to_string(getpid());
};

TEST_F(SavedStateTest, KeepsRolesAndTheRunningSpec) {
  pb::Configuration configuration = WithSync(kUnknown);
  pb::SyncConfiguration& sync = configuration.mutable_syncs()->at("a");
  sync.set_revision(9);
  sync.set_running_spec(kFull);
  (*sync.mutable_pods())["trainer"].set_trainer(true);
  (*sync.mutable_pods())["engine"].add_groups("actors");
  ASSERT_TRUE(Open()->Save(configuration).ok());
  EXPECT_TRUE(google::protobuf::util::MessageDifferencer::Equals(Open()->configuration(), configuration));
}

TEST_F(SavedStateTest, VersionsRiseFromTheOperatorsAndEndWithTheResource) {
  pb::Configuration configuration = WithSync("{}");
  configuration.mutable_syncs()->at("a").set_highest_version(40);
  ASSERT_TRUE(Open()->Save(configuration).ok());
  ASSERT_TRUE(Open()->Save(WithSync("{}")).ok());
  EXPECT_EQ(Open()->Highest("a"), 40);
  ASSERT_TRUE(Open()->Save(WithSync("{}", "another resource")).ok());
  EXPECT_EQ(Open()->Highest("a"), 0);
}

TEST_F(SavedStateTest, OpensAFileWithOnlyTheRequiredFields) {
  std::filesystem::create_directories(folder_);
  std::ofstream(folder_ / "state.json") << R"({"format": 1, "generation": 7, "node": "n:1",
      "syncs": {"a": {"coordinator": "n:1", "spec": "{}", "versionBound": 101}}})";
  EXPECT_EQ(Open()->Highest("a"), 101);
  EXPECT_EQ(Open()->configuration().syncs().at("a").coordinator(), "n:1");
}

}  // namespace
}  // namespace weightsync::server
