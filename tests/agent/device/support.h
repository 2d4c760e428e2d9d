#pragma once

#include <gmock/gmock.h>

#include <cstdio>
#include <cstdlib>

#include "agent/device/device.h"
#include "agent/device/nccl.h"
#include "tests/doubles/test_gpu.h"

namespace weightsync {

inline constexpr int64_t kMiB = 1 << 20;

inline std::string ErrorOf(const absl::Status& status) { return std::string(status.message()); }
template <typename T>
std::string ErrorOf(const absl::StatusOr<T>& result) {
  return ErrorOf(result.status());
}

inline std::shared_ptr<Device> OpenTestDevice(int index = 0, int64_t limit = 64 * kMiB) {
  OpenTestGpu(index);  // Keeps the context.
  return device::OpenDevice(TestGpuUuid(index), limit).value();
}

// For death tests, whose child starts anew and so has not loaded the driver.
class FreshProcessTest : public testing::Test {
 protected:
  FreshProcessTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  static void SetVariable(const char* name, const char* value) {
    setenv(name, value, 1);  // NOLINT(concurrency-mt-unsafe)
  }

  [[noreturn]] static void ExitSaying(const std::string& text) {
    std::fputs(text.c_str(), stderr);
    std::_Exit(0);
  }
};

namespace device {

// One rank of a communicator, with a buffer.
struct TestRank {
  static constexpr int64_t kBytes = 4 * kMiB;

  explicit TestRank(int index) : device(OpenTestDevice(index)) {}
  ~TestRank() {
    communicator.reset();
    stream->Finish().IgnoreError();
  }

  void Join(const std::string& id, int rank, int ranks) {
    communicator = JoinNccl(*stream, id, rank, ranks).value();
  }

  absl::Status Post(bool sends, int peer, int64_t bytes) const {
    using Transfer = Communicator::Transfer;
    const Transfer transfer{sends ? Transfer::kSend : Transfer::kReceive, peer, memory->data(), bytes};
    return communicator->Post({&transfer, 1});
  }

  // Until it has joined, or what was posted is on the stream.
  absl::Status AwaitReady(Duration patience = std::chrono::seconds(60)) const {
    return Outcome(PollUntil(Clock::now() + patience, [this] { return communicator->Ready(); }));
  }

  absl::Status AwaitDone(Duration patience = std::chrono::seconds(60)) const {
    return Outcome(PollUntil(Clock::now() + patience, [this] {
      const absl::StatusOr<bool> ready = communicator->Ready();
      return ready.value_or(false) ? stream->Idle() : ready;
    }));
  }

  static absl::Status Outcome(const absl::StatusOr<bool>& reached) {
    return reached.value_or(true) ? reached.status() : absl::DeadlineExceededError("late");
  }

  const std::shared_ptr<Device> device;
  const std::shared_ptr<DeviceMemory> memory = AllocateZeros(*device, DeviceTag::kBuffer, kBytes).value();
  const std::unique_ptr<Stream> stream = device->NewStream().value();
  std::unique_ptr<Communicator> communicator;
};

// Ranks 0 and 1, each on the device of its number.
struct TestPair {
  void Join() {
    const std::string id = NewNcclId(*sender.stream).value();
    sender.Join(id, 0, 2);
    receiver.Join(id, 1, 2);
    ASSERT_EQ(sender.AwaitReady(), absl::OkStatus());
    ASSERT_EQ(receiver.AwaitReady(), absl::OkStatus());
  }

  void Post(int64_t sent, int64_t received) const {
    ASSERT_EQ(sender.Post(true, 1, sent), absl::OkStatus());
    ASSERT_EQ(receiver.Post(false, 0, received), absl::OkStatus());
    // An error shows again at the next question.
    sender.AwaitReady().IgnoreError();
    receiver.AwaitReady().IgnoreError();
  }

  TestRank sender{0};
  TestRank receiver{1};
};

}  // namespace device
}  // namespace weightsync
