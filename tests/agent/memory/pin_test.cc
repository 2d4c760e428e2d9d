#include <sys/mman.h>

#include "agent/memory/arena.h"
#include "tests/agent/device/support.h"

namespace weightsync::memory {
namespace {

class PinTest : public testing::Test {
 protected:
  static constexpr int64_t kBytes = 3 * kMiB;

  void SetUp() override {
    SKIP_WITHOUT_GPUS(1);
    gpu_ = OpenTestGpu();
    pinned_before_ = gpu_->device().pinned();
  }

  Bytes NewArena() { return MapArena({ledger_, "sync"}, Tag::kStore, "store", kBytes).value(); }
  int64_t pinned() const { return gpu_->device().pinned() - pinned_before_; }

  void ExpectCopiesFrom(std::byte* data, uint64_t seed) {
    const std::vector<std::byte> bytes = RandomBytes(kMiB, seed);
    WriteBytes(nullptr, data, bytes);
    const DeviceBuffer buffer = gpu_->TakeBuffer(Gpu::Use::kSend).value();
    WriteBytes(&gpu_->device(), buffer->data(), {data, kMiB});
    EXPECT_TRUE(ReadBytes(&gpu_->device(), buffer->data(), kMiB) == bytes);
  }

  Ledger ledger_{64 * kMiB};
  std::shared_ptr<Gpu> gpu_;
  int64_t pinned_before_ = 0;
};

// Row H3. A stale registration would be refused, or would copy from the pages that were there before.
TEST_F(PinTest, NewPagesAtAnAddressThatWasPinnedCanBePinned) {
  const int64_t registered = OnDoubles() ? DoubleCount("registered_bytes") : 0;
  void* address = nullptr;
  for (int round = 0; round < 3; ++round) {
    address = mmap(address, kBytes, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | (round > 0 ? MAP_FIXED : 0), -1, 0);
    ASSERT_NE(address, MAP_FAILED);
    const auto pin = gpu_->device().Pin(static_cast<std::byte*>(address), kBytes);
    ASSERT_EQ(pin.status(), absl::OkStatus());
    ExpectCopiesFrom(static_cast<std::byte*>(address), round);
  }
  munmap(address, kBytes);
  EXPECT_EQ(pinned(), 0);
  EXPECT_EQ(OnDoubles() ? DoubleCount("registered_bytes") : 0, registered);
}

// Row H3, as stores meet it: the system gives a new arena the address of the last.
TEST_F(PinTest, AnArenaStaysPinnedUntilItsLastBytesAreDroppedAndNoLonger) {
  const int64_t registered = OnDoubles() ? DoubleCount("registered_bytes") : 0;
  for (int round = 0; round < 3; ++round) {
    Bytes arena = NewArena();
    Bytes part(arena, arena.get() + kMiB);
    ASSERT_EQ(PinArena(part, gpu_->device()), absl::OkStatus());
    ASSERT_EQ(PinArena(arena, gpu_->device()), absl::OkStatus());
    arena.reset();
    EXPECT_EQ(pinned(), kBytes);
    ExpectCopiesFrom(part.get(), round);
    part.reset();
    EXPECT_EQ(pinned(), 0);
    EXPECT_EQ(OnDoubles() ? DoubleCount("registered_bytes") : 0, registered);
  }
  EXPECT_EQ(ledger_.Held("sync"), 0);
}

TEST_F(PinTest, AnArenaThatCannotBePinnedStillServesAndTheCauseIsKept) {
  SKIP_WITHOUT_DOUBLES();
  SetFaults("cuMemHostRegister fail:304");
  const Bytes arena = NewArena();
  gpu_->Pin(arena);
  EXPECT_THAT(ErrorOf(gpu_->unpinned()), testing::HasSubstr("CUDA_ERROR_OPERATING_SYSTEM"));
  EXPECT_EQ(pinned(), 0);
  ExpectCopiesFrom(arena.get(), 1);
}

}  // namespace
}  // namespace weightsync::memory
