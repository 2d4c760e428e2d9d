// NCCL's double refuses what it claims to, and injects the faults that it lists.

#include <nccl.h>

#include "agent/device/library.h"
#include "tests/agent/device/support.h"

namespace weightsync::device {
namespace {

constexpr std::chrono::milliseconds kStallSeen(30);

class NcclDoubleTest : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_DOUBLES(); }

  static void ExpectRefusal(const absl::Status& status, const char* violation) {
    EXPECT_THAT(ErrorOf(status), testing::HasSubstr(violation));
    EXPECT_GE(TakeViolations(), 1);
  }
};

TEST_F(NcclDoubleTest, RefusesTwoRanksOnOneDevice) {
  {
    TestRank first(0);
    TestRank second(0);
    const std::string id = device::NewNcclId(*first.stream).value();
    first.Join(id, 0, 2);
    second.Join(id, 1, 2);
    EXPECT_THAT(ErrorOf(first.AwaitReady()), testing::HasSubstr("invalid usage"));
    EXPECT_THAT(ErrorOf(second.AwaitReady()), testing::HasSubstr("invalid usage"));
  }
  EXPECT_EQ(TakeViolations(), 2);
}

TEST_F(NcclDoubleTest, RefusesASendAndAReceiveOfDifferentSizesAndHoldsTheirStreams) {
  TestPair pair;
  pair.Join();
  pair.Post(100, 101);
  EXPECT_THAT(ErrorOf(pair.sender.AwaitDone()), testing::HasSubstr("invalid usage"));
  EXPECT_THAT(ErrorOf(pair.receiver.AwaitDone()), testing::HasSubstr("invalid usage"));
  EXPECT_EQ(TakeViolations(), 2);
  EXPECT_FALSE(pair.sender.stream->Idle().value());
}

TEST_F(NcclDoubleTest, RefusesWorkWhileInProgressAndWorkThatCannotBeDone) {
  TestPair pair;
  const std::string id = device::NewNcclId(*pair.sender.stream).value();
  pair.sender.Join(id, 0, 2);
  ExpectRefusal(pair.sender.Post(true, 1, 1), "still in progress");
  ExpectRefusal(device::JoinNccl(*pair.sender.stream, id, 0, 2).status(), "used before");

  pair.Join();
  ExpectRefusal(pair.sender.Post(true, 2, 1), "no such peer");
  ExpectRefusal(pair.sender.Post(true, 0, 1), "no receive in its group");
  ExpectRefusal(pair.sender.Post(true, 1, TestRank::kBytes + 1), "passes the end");
  ASSERT_EQ(pair.sender.Post(true, 1, 1), absl::OkStatus());
  EXPECT_TRUE(pair.sender.stream->Idle().value()) << "The group is not on the stream yet.";
  ExpectRefusal(pair.sender.Post(true, 1, 1), "still in progress");
}

TEST_F(NcclDoubleTest, RefusesACommunicatorAfterItsAbort) {
  struct {
    device::Library library{"NCCL", "WEIGHTSYNC_NCCL_LIBRARY", ""};
    WEIGHTSYNC_FUNCTION(ncclGetUniqueId);
    WEIGHTSYNC_FUNCTION(ncclCommInitRankConfig);
    WEIGHTSYNC_FUNCTION(ncclCommGetAsyncError);
    WEIGHTSYNC_FUNCTION(ncclCommAbort);
  } nccl;
  const TestRank rank(0);
  rank.stream->Enter();
  ncclUniqueId id{};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t communicator = nullptr;
  ncclResult_t state = ncclSuccess;
  ASSERT_EQ(nccl.ncclGetUniqueId(&id), ncclSuccess);
  ASSERT_EQ(nccl.ncclCommInitRankConfig(&communicator, 1, id, 0, &config), ncclInProgress);
  ASSERT_EQ(nccl.ncclCommAbort(communicator), ncclSuccess);
  EXPECT_EQ(nccl.ncclCommGetAsyncError(communicator, &state), ncclInvalidArgument);
  EXPECT_EQ(nccl.ncclCommAbort(communicator), ncclInvalidArgument);
  EXPECT_EQ(TakeViolations(), 2);
}

TEST_F(NcclDoubleTest, StallsCorruptsAndFailsTransfers) {
  TestPair pair;
  pair.Join();
  const auto received = [&] {
    return ReadBytes(pair.receiver.device.get(), pair.receiver.memory->data(), 1)[0];
  };
  SetFaults("nccl-transfer stall");
  pair.Post(8, 8);
  EXPECT_EQ(ErrorOf(pair.receiver.AwaitDone(kStallSeen)), "late");
  SetFaults("");
  EXPECT_EQ(pair.receiver.AwaitDone(), absl::OkStatus());
  EXPECT_EQ(received(), std::byte{0});

  SetFaults("nccl-transfer corrupt");
  pair.Post(8, 8);
  EXPECT_EQ(pair.receiver.AwaitDone(), absl::OkStatus());
  EXPECT_NE(received(), std::byte{0});

  SetFaults("nccl-transfer fail");
  pair.Post(8, 8);
  EXPECT_THAT(ErrorOf(pair.receiver.AwaitDone()), testing::HasSubstr("unhandled system error"));
}

}  // namespace
}  // namespace weightsync::device
