#include "tests/agent/coordinator/coordinator_fixture.h"

namespace weightsync::coordinator {
namespace {

// `weightsync check` asks through connection 1. Members 3 and 4 are the replicas "a" and "b".
class CheckRequestsTest : public CoordinatorFixture {
 protected:
  static constexpr std::chrono::seconds kTimeout{5};

  CheckRequestsTest() {
    for (const ConnectionId connection : {1, 3, 4}) Attach(connection);
    for (const uint32_t rank : {0, 1}) Join(1 + rank, {1, "", rank, 2});
    Join(3, {3, "a"});
    Join(4, {4, "b"});
  }

  void Check(const std::string& replica) {
    pb::Event event;
    event.mutable_check()->set_replica(replica);
    event.mutable_check()->set_timeout_seconds(kTimeout.count());
    coordinator_->Handle(1, event, now_);
  }
  std::vector<std::string> Results() const {
    std::vector<std::string> results;
    for (const pb::AuditResult& result : checked_.results())
      results.push_back(result.replica() + " " + result.result());
    return results;
  }
};

TEST_F(CheckRequestsTest, AnswersWhenTheReplicasNextUpdateHasBeenAudited) {
  Publish();
  Check("a");
  Call({3}, pb::Call::UPDATE);
  for (int answers = 0; answers < 10 && !last_[3].has_outcome(); ++answers) {
    EXPECT_TRUE(Results().empty());
    Done({3});
    coordinator_->Advance(now_);
  }
  EXPECT_THAT(Results(), testing::ElementsAre("a passed"));
}

TEST_F(CheckRequestsTest, AtItsDeadlineSaysWhoHasLeftAndWhoHasNotUpdated) {
  Check("");
  coordinator_->Detach(3, now_);
  EXPECT_TRUE(Results().empty());
  coordinator_->Advance(now_ + kTimeout);
  EXPECT_THAT(Results(), testing::ElementsAre("a skipped", "b pending"));
}

TEST_F(CheckRequestsTest, AnUnknownReplicaIsRefusedWithTheNamesThatThereAre) {
  Check("c");
  EXPECT_THAT(checked_.failure().message(),
              testing::AllOf(testing::HasSubstr("default/a"), testing::HasSubstr("default/b")));
}

}  // namespace
}  // namespace weightsync::coordinator
