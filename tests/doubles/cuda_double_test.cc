// The driver's double refuses what it claims to, or the other tests would prove little.

#include <sys/mman.h>

#include <csignal>
#include <thread>

#include "agent/device/driver.h"
#include "tests/agent/device/support.h"
#include "tests/fixture_folder.h"

namespace weightsync::device {
namespace {

using testing::ExitedWithCode;

// The result of a call that must have counted as one violation.
CUresult Refused(CUresult result) { return TakeViolations() == 1 ? result : CUDA_SUCCESS; }

class CudaDoubleTest : public testing::Test {
 protected:
  static constexpr int64_t kGranule = 2 * kMiB;

  void SetUp() override {
    SKIP_WITHOUT_DOUBLES();
    device_ = OpenTestDevice();
    memory_ = device::AllocateZeros(*device_, device::DeviceTag::kBuffer, kGranule).value();
    stream_ = device_->NewStream().value();
    handle_ = static_cast<CUstream>(stream_->Enter());
    address_ = device::AddressOf(memory_->data());
  }

  static const device::Driver& cu() { return device::Driver::Get(); }

  std::shared_ptr<Device> device_;
  std::shared_ptr<device::DeviceMemory> memory_;
  std::unique_ptr<device::Stream> stream_;
  CUstream handle_ = nullptr;
  CUdeviceptr address_ = 0;
};

TEST_F(CudaDoubleTest, HoldsAnAllocationToItsGranularityAndItsOrderOfSteps) {
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemGenericAllocationHandle allocation = 0;
  CUdeviceptr address = 0;
  int descriptor = -1;
  EXPECT_EQ(Refused(cu().cuMemCreate(&allocation, kMiB, &properties, 0)), CUDA_ERROR_INVALID_VALUE);
  ASSERT_EQ(cu().cuMemCreate(&allocation, 2 * kGranule, &properties, 0), CUDA_SUCCESS);
  EXPECT_EQ(Refused(cu().cuMemExportToShareableHandle(&descriptor, allocation,
                                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)),
            CUDA_ERROR_INVALID_VALUE);
  ASSERT_EQ(cu().cuMemAddressReserve(&address, 2 * kGranule, 0, 0, 0), CUDA_SUCCESS);
  EXPECT_EQ(Refused(cu().cuMemMap(address + kGranule, 2 * kGranule, 0, allocation, 0)),
            CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(Refused(cu().cuMemMap(address, kGranule, kGranule, allocation, 0)), CUDA_ERROR_NOT_SUPPORTED);
  ASSERT_EQ(cu().cuMemMap(address, 2 * kGranule, 0, allocation, 0), CUDA_SUCCESS);
  EXPECT_EQ(Refused(cu().cuMemsetD8Async(address, 0, 1, handle_)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(Refused(cu().cuMemUnmap(address, kGranule)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(Refused(cu().cuMemAddressFree(address, 2 * kGranule)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cu().cuMemUnmap(address, 2 * kGranule), CUDA_SUCCESS);
  EXPECT_EQ(cu().cuMemAddressFree(address, 2 * kGranule), CUDA_SUCCESS);
  EXPECT_EQ(cu().cuMemRelease(allocation), CUDA_SUCCESS);
  EXPECT_EQ(Refused(cu().cuMemRelease(allocation)), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(CudaDoubleTest, HoldsCopiesToTheirBoundsAndTheDevicesAccess) {
  std::byte host[16] = {};
  EXPECT_EQ(Refused(cu().cuMemcpyHtoDAsync(address_ + kGranule - 1, host, 2, handle_)),
            CUDA_ERROR_INVALID_VALUE);
  const CUmemAccessDesc read_only{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READ};
  ASSERT_EQ(cu().cuMemSetAccess(address_, kGranule, &read_only, 1), CUDA_SUCCESS);
  EXPECT_EQ(Refused(cu().cuMemcpyHtoDAsync(address_, host, 1, handle_)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cu().cuMemcpyDtoHAsync(host, address_, 1, handle_), CUDA_SUCCESS);
  EXPECT_EQ(stream_->Finish(), absl::OkStatus());

  const std::unique_ptr<device::Stream> elsewhere = OpenTestDevice(1)->NewStream().value();
  EXPECT_EQ(Refused(cu().cuMemcpyDtoHAsync(host, address_, 1, static_cast<CUstream>(elsewhere->Enter()))),
            CUDA_ERROR_INVALID_VALUE);
}

TEST_F(CudaDoubleTest, NeedsACurrentContextInEachThread) {
  std::thread([&] {
    EXPECT_EQ(Refused(cu().cuMemsetD8Async(address_, 0, 1, handle_)), CUDA_ERROR_INVALID_CONTEXT);
  }).join();
}

TEST_F(CudaDoubleTest, RunsWorkAfterTheCallHasReturned) {
  auto seen = std::byte{1};
  // Work that nobody asks after runs in the end, so a machine that is very busy needs another try.
  bool pending = false;
  for (int attempt = 0; attempt < 5 && !pending; ++attempt) {
    stream_->Copy({&seen}, {memory_->data(), device_.get()}, 1);
    pending = !stream_->Idle().value();
    ASSERT_EQ(stream_->Finish(), absl::OkStatus());
  }
  EXPECT_TRUE(pending);
  EXPECT_EQ(seen, std::byte{0});
}

TEST_F(CudaDoubleTest, KeepsTheRulesOfRegistration) {
  auto* const pages = static_cast<std::byte*>(
      mmap(nullptr, 2 * kMiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ASSERT_EQ(cu().cuMemHostRegister(pages, kMiB, 0), CUDA_SUCCESS);
  EXPECT_EQ(Refused(cu().cuMemHostRegister(pages, kMiB, 0)), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  EXPECT_EQ(Refused(cu().cuMemHostRegister(pages + kMiB / 2, kMiB, 0)),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  EXPECT_EQ(Refused(cu().cuMemHostUnregister(pages + kMiB / 2)), CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
  EXPECT_EQ(Refused(cu().cuMemcpyHtoDAsync(address_, pages + kMiB - 1, 2, handle_)),
            CUDA_ERROR_INVALID_VALUE);
  munmap(pages, 2 * kMiB);
  EXPECT_EQ(Refused(cu().cuMemHostUnregister(pages)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(Refused(cu().cuMemHostRegister(pages, kMiB, 0)), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(CudaDoubleTest, ImportsOnlyWhatWasExported) {
  const Descriptor plain(memfd_create("plain", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(plain.get(), kGranule), 0);
  EXPECT_THAT(ErrorOf(device_->Import(plain.get(), kGranule)),
              testing::HasSubstr("CUDA_ERROR_INVALID_VALUE"));
  EXPECT_EQ(TakeViolations(), 1);
}

TEST_F(CudaDoubleTest, CorruptsKernelsOnlyWhileTheFaultsSaySo) {
  const std::shared_ptr<Gpu> gpu = OpenTestGpu();
  const auto zeros = ConstView::Dense(gpu->zeros()->data(), 1, {8}, &gpu->device());
  const uint64_t right = gpu->kernels().Fingerprint(zeros, {0}, 0);
  SetFaults("cuInit hang\nkernel corrupt\n");
  EXPECT_NE(gpu->kernels().Fingerprint(zeros, {0}, 0), right);
  SetFaults("");
  EXPECT_EQ(gpu->kernels().Fingerprint(zeros, {0}, 0), right);
}

using CudaDoubleProcessTest = FreshProcessTest;

TEST_F(CudaDoubleProcessTest, TheHostCannotTouchADevicePointer) {
  SKIP_WITHOUT_DOUBLES();
  const auto touch = [] {
    const std::shared_ptr<Gpu> gpu = OpenTestGpu();
    std::signal(SIGSEGV, [](int) { std::_Exit(SIGSEGV); });
    *static_cast<volatile std::byte*>(gpu->zeros()->data()) = {};
  };
  EXPECT_EXIT(touch(), ExitedWithCode(SIGSEGV), "");
}

TEST_F(CudaDoubleProcessTest, AKernelThatReadsOneByteTooManyFaults) {
  SKIP_WITHOUT_DOUBLES();
  const auto overrun = [] {
    const std::shared_ptr<Gpu> gpu = OpenTestGpu();
    const device::DeviceMemory& zeros = *gpu->zeros();
    gpu->kernels().Fingerprint(ConstView::Dense(zeros.data(), 1, {zeros.bytes() + 1}, &gpu->device()), {0},
                               0);
    ExitSaying(ErrorOf(gpu->kernels().status()));
  };
  EXPECT_EXIT(
      overrun(), ExitedWithCode(0),
      "cuda double: violation: RunTiles: the device address is not mapped.*CUDA_ERROR_ILLEGAL_ADDRESS");
}

TEST_F(CudaDoubleProcessTest, MemoryMayNotGoBeforeTheWorkThatUsesIt) {
  SKIP_WITHOUT_DOUBLES();
  const auto free_early = [] {
    const std::shared_ptr<Device> device = OpenTestDevice();
    const std::unique_ptr<device::Stream> stream = device->NewStream().value();
    for (int attempt = 0; attempt < 5 && stream->Finish().ok(); ++attempt)
      stream->Zero(device->Allocate(device::DeviceTag::kBuffer, 1).value()->data(), 1);
    ExitSaying("");
  };
  EXPECT_EXIT(free_early(), ExitedWithCode(0), "violation: cuMemsetD8Async: device memory was unmapped");
}

TEST_F(CudaDoubleProcessTest, NamesDevicesByTheirNumbersAndKeepsItsCountersInAFile) {
  SKIP_WITHOUT_DOUBLES();
  const auto report = [] {
    std::string text;
    {
      const FixtureFolder folder;
      folder.Write("other", "");
      SetVariable("CUDA_DOUBLE_STATS", folder.path().c_str());
      SetVariable("CUDA_DOUBLE_DEVICES", "15,2");
      const std::shared_ptr<Device> device = device::OpenDevice(TestGpuUuid(), 0).value();
      std::getline(std::ifstream(folder.path() / std::to_string(getpid())), text);
    }
    ExitSaying(TestGpuUuid() + " " + text);
  };
  EXPECT_EXIT(report(), ExitedWithCode(0), "GPU-00000000-0000-0000-0000-000000000010 contexts +1$");
}

}  // namespace
}  // namespace weightsync::device
