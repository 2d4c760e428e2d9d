#include "tests/agent/device/support.h"

namespace weightsync::device {
namespace {

using testing::HasSubstr;
using Transfer = Communicator::Transfer;

constexpr std::chrono::milliseconds kShortWait(30);

class CommunicatorTest : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPUS(1);
    if (!OnDoubles() && !NcclVersion().ok()) GTEST_SKIP() << NcclVersion().status();
  }
};

TEST_F(CommunicatorTest, ARankSendsToItself) {
  TestRank rank(0);
  const std::vector<std::byte> bytes = RandomBytes(kMiB + 3, 1);
  std::byte* const from = rank.memory->data();
  std::byte* const to = from + 2 * kMiB;
  WriteBytes(rank.device.get(), from, bytes);
  rank.Join(NewNcclId(*rank.stream).value(), 0, 1);
  ASSERT_EQ(rank.AwaitReady(), absl::OkStatus());

  const Transfer group[] = {{Transfer::kSend, 0, from, std::ssize(bytes)},
                            {Transfer::kReceive, 0, to, std::ssize(bytes)}};
  ASSERT_EQ(rank.communicator->Post(group), absl::OkStatus());
  ASSERT_EQ(rank.AwaitDone(), absl::OkStatus());
  EXPECT_TRUE(ReadBytes(rank.device.get(), to, std::ssize(bytes)) == bytes);
}

TEST_F(CommunicatorTest, RefusesAMalformedIdAndASettingThatWouldMakeItBlock) {
  const TestRank rank(0);
  EXPECT_THAT(ErrorOf(JoinNccl(*rank.stream, "short", 0, 1)), HasSubstr("id is malformed"));
  const std::string id = NewNcclId(*rank.stream).value();
  setenv("NCCL_COMM_BLOCKING", "1", 1);  // NOLINT(concurrency-mt-unsafe)
  EXPECT_THAT(ErrorOf(JoinNccl(*rank.stream, id, 0, 1)), HasSubstr("NCCL_COMM_BLOCKING"));
  unsetenv("NCCL_COMM_BLOCKING");  // NOLINT(concurrency-mt-unsafe)
}

// NCCL wants a thread for each communicator, which the transport's suite gives it. The double does not.

TEST_F(CommunicatorTest, AGroupsTransfersArriveInOrder) {
  SKIP_WITHOUT_DOUBLES();
  TestPair pair;
  pair.Join();
  std::vector<std::byte> bytes = RandomBytes(2 * kMiB, 2);
  std::byte* const from = pair.sender.memory->data();
  std::byte* const to = pair.receiver.memory->data();
  WriteBytes(pair.sender.device.get(), from, bytes);
  const Transfer sends[] = {{Transfer::kSend, 1, from, kMiB}, {Transfer::kSend, 1, from + kMiB, kMiB}};
  const Transfer receives[] = {{Transfer::kReceive, 0, to + kMiB, kMiB}, {Transfer::kReceive, 0, to, kMiB}};
  ASSERT_EQ(pair.sender.communicator->Post(sends), absl::OkStatus());
  ASSERT_EQ(pair.sender.AwaitReady(), absl::OkStatus());
  ASSERT_EQ(pair.receiver.communicator->Post(receives), absl::OkStatus());
  ASSERT_EQ(pair.receiver.AwaitDone(), absl::OkStatus());
  std::rotate(bytes.begin(), bytes.begin() + kMiB, bytes.end());
  EXPECT_TRUE(ReadBytes(pair.receiver.device.get(), to, 2 * kMiB) == bytes);
}

TEST_F(CommunicatorTest, DestroyingOneFreesAStreamThatWaitsForASilentPeer) {
  SKIP_WITHOUT_DOUBLES();
  TestPair pair;
  pair.Join();
  const int64_t communicators = DoubleCount("communicators");
  ASSERT_EQ(pair.sender.Post(true, 1, 1), absl::OkStatus());
  EXPECT_EQ(ErrorOf(pair.sender.AwaitDone(kShortWait)), "late");
  pair.sender.communicator.reset();
  EXPECT_EQ(pair.sender.stream->Finish(), absl::OkStatus());
  EXPECT_EQ(DoubleCount("communicators"), communicators - 1);
}

TEST_F(CommunicatorTest, APeerThatHasGoneIsAnErrorAndSparesTheDevice) {
  SKIP_WITHOUT_DOUBLES();
  TestPair pair;
  pair.Join();
  pair.sender.communicator.reset();
  ASSERT_EQ(pair.receiver.Post(false, 0, 1), absl::OkStatus());
  EXPECT_THAT(ErrorOf(pair.receiver.AwaitDone()), HasSubstr("remote process exited"));
  pair.receiver.communicator.reset();
  EXPECT_EQ(pair.receiver.stream->Finish(), absl::OkStatus());
}

TEST_F(CommunicatorTest, JoiningNeverBlocksAndReportsItsFailure) {
  SKIP_WITHOUT_DOUBLES();
  TestRank rank(0);
  rank.Join(NewNcclId(*rank.stream).value(), 0, 2);
  EXPECT_EQ(ErrorOf(rank.AwaitReady(kShortWait)), "late");
  SetFaults("nccl-init fail");
  rank.Join(NewNcclId(*rank.stream).value(), 0, 1);
  EXPECT_THAT(ErrorOf(rank.AwaitReady()), HasSubstr("unhandled system error"));
}

}  // namespace
}  // namespace weightsync::device
