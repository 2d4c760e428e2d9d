#include "agent/coordinator/checks.h"

#include <gtest/gtest.h>

namespace weightsync::coordinator {
namespace {

class ChecksTest : public testing::Test {
 protected:
  using Check = pb::LastCheck;

  static Check Of(const std::string& replica, uint64_t version, Check::Result result) {
    Check check;
    check.set_replica(replica);
    check.set_version(version);
    check.set_result(result);
    return check;
  }
  // What is shown afterwards.
  Check::Result Verify(const std::string& replica, uint64_t version, Check::Result result) {
    checks_.Record(Of(replica, version, result));
    return checks_.last().check.value_or(Check()).result();
  }
  Check::Result Audit(const std::string& replica, uint64_t version, Check::Result result) {
    checks_.RecordAudit(Of(replica, version, result));
    return checks_.last_audit().check.value_or(Check()).result();
  }

  Checks checks_;
};

TEST_F(ChecksTest, AFailureStandsUntilItsReplicaOrANewerVersionPasses) {
  Verify("a", 1, Check::FAILED);
  EXPECT_EQ(Verify("b", 1, Check::PASSED), Check::FAILED);
  EXPECT_EQ(Verify("a", 1, Check::PASSED), Check::PASSED);
  EXPECT_EQ(Verify("a", 1, Check::FAILED), Check::FAILED);
  EXPECT_EQ(Verify("b", 2, Check::PASSED), Check::PASSED);
}

TEST_F(ChecksTest, APassOfTheSameVersionNeitherHidesARepairNorRedatesIt) {
  Verify("a", 1, Check::REPAIRED);
  checks_.Advance(Time());
  EXPECT_EQ(Verify("a", 1, Check::PASSED), Check::REPAIRED);
  checks_.Advance(Time() + std::chrono::seconds(1));
  EXPECT_TRUE(checks_.last().at == Time());
  EXPECT_EQ(checks_.repairs(), 1);
}

TEST_F(ChecksTest, OfOneVersionsAuditsTheWorstIsShown) {
  Audit("a", 1, Check::UNPROVEN);
  EXPECT_EQ(Audit("b", 1, Check::PASSED), Check::UNPROVEN);
  EXPECT_EQ(Audit("c", 1, Check::FAILED), Check::FAILED);
  EXPECT_EQ(Audit("d", 1, Check::SKIPPED), Check::FAILED);
  EXPECT_EQ(Audit("d", 2, Check::PASSED), Check::PASSED);
}

}  // namespace
}  // namespace weightsync::coordinator
