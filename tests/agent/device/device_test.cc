#include "agent/device/watchdog.h"
#include "tests/agent/device/support.h"

namespace weightsync::device {
namespace {

using testing::ExitedWithCode;
using testing::HasSubstr;

TEST(Device, IsFoundByItsUuid) {
  SKIP_WITHOUT_GPUS(1);
  const DeviceInfo info = OpenTestDevice()->info();
  EXPECT_THAT(info.uuid, testing::MatchesRegex("GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"));
  EXPECT_GE(info.capability, 80);
  EXPECT_THAT(ErrorOf(OpenDevice("GPU-none", 0)), HasSubstr("GPU-none is not among them"));
}

TEST(Device, CountsRoundedSizesByTagAndRefusesWhatPassesItsLimit) {
  SKIP_WITHOUT_GPUS(1);
  const std::shared_ptr<Device> device = OpenTestDevice(0, 8 * kMiB);
  std::shared_ptr<DeviceMemory> window = device->Allocate(DeviceTag::kWindow, 2 * kMiB + 1).value();
  const std::shared_ptr<DeviceMemory> buffer = device->Allocate(DeviceTag::kBuffer, 1).value();
  EXPECT_EQ(device->Held(DeviceTag::kWindow), 4 * kMiB);
  EXPECT_EQ(device->Held(DeviceTag::kBuffer), buffer->bytes());

  EXPECT_THAT(ErrorOf(device->Allocate(DeviceTag::kScratch, 4 * kMiB)), HasSubstr("--device-memory-limit"));
  EXPECT_EQ(device->status(), absl::OkStatus());
  window.reset();
  EXPECT_EQ(device->Held(DeviceTag::kWindow), 0);
  EXPECT_EQ(ErrorOf(device->Allocate(DeviceTag::kScratch, 6 * kMiB)), "");
}

TEST(Device, LeavesNothingBehindWhicheverStepOfAnAllocationFails) {
  SKIP_WITHOUT_DOUBLES();
  const std::shared_ptr<Device> device = OpenTestDevice();
  const int64_t allocated = DoubleCount("allocated_bytes");
  const int64_t mapped = DoubleCount("mapped_bytes");
  for (const std::string call : {"cuMemGetAllocationGranularity", "cuMemCreate", "cuMemAddressReserve",
                                 "cuMemMap", "cuMemSetAccess"}) {
    SetFaults(call + " fail:2");
    EXPECT_EQ(ErrorOf(device->Allocate(DeviceTag::kBuffer, 1)),
              call + " failed with CUDA_ERROR_OUT_OF_MEMORY (out of memory).");
    EXPECT_EQ(device->Held(DeviceTag::kBuffer), 0);
    EXPECT_EQ(DoubleCount("allocated_bytes"), allocated);
    EXPECT_EQ(DoubleCount("mapped_bytes"), mapped);
  }
  EXPECT_EQ(device->status(), absl::OkStatus());
}

TEST(Device, HasAContextOnlyWhileSomethingHoldsIt) {
  SKIP_WITHOUT_DOUBLES();
  const int64_t contexts = DoubleCount("contexts");
  const int64_t allocated = DoubleCount("allocated_bytes");
  const std::string uuid = TestGpuUuid(3);
  EXPECT_EQ(DoubleCount("contexts"), contexts);

  DeviceBuffer buffer = Gpu::Open(uuid, {}).value()->TakeBuffer(Gpu::Use::kSend).value();
  EXPECT_EQ(DoubleCount("contexts"), contexts + 1);
  buffer.reset();
  EXPECT_EQ(DoubleCount("contexts"), contexts);
  EXPECT_EQ(DoubleCount("allocated_bytes"), allocated);
}

TEST(Device, OpensInExclusiveModeIfTheDriverGivesAContextAsUnderMps) {
  SKIP_WITHOUT_DOUBLES();
  SetFaults("compute-mode exclusive");
  EXPECT_EQ(OpenDevice(TestGpuUuid(), 0).status(), absl::OkStatus());
}

TEST(Device, BlamesTheComputeModeForARefusedContextOnlyIfItIsExclusive) {
  SKIP_WITHOUT_DOUBLES();
  SetFaults("compute-mode exclusive\ncuDevicePrimaryCtxRetain fail:46");
  EXPECT_THAT(ErrorOf(OpenDevice(TestGpuUuid(), 0)),
              testing::ContainsRegex("allows no second process without MPS.*CUDA_ERROR_DEVICE_UNAVAILABLE"));
  SetFaults("cuDevicePrimaryCtxRetain fail:46");
  EXPECT_THAT(
      ErrorOf(OpenDevice(TestGpuUuid(), 0)),
      testing::AllOf(HasSubstr("CUDA_ERROR_DEVICE_UNAVAILABLE"), testing::Not(HasSubstr("compute mode"))));
}

TEST(Device, SaysWhyItsKernelsDoNotLoad) {
  SKIP_WITHOUT_DOUBLES();
  SetFaults("cuModuleLoadData fail:209");
  EXPECT_THAT(ErrorOf(Gpu::Open(TestGpuUuid(), {})),
              testing::ContainsRegex("do not load on sm_90 .*CUDA_ERROR_NO_BINARY_FOR_GPU"));
}

TEST(Stream, TheFirstFailureSticksToTheDeviceAndNothingMoreIsQueued) {
  SKIP_WITHOUT_DOUBLES();
  const std::shared_ptr<Device> device = OpenTestDevice();
  const std::shared_ptr<DeviceMemory> memory = device->Allocate(DeviceTag::kBuffer, 1).value();
  const std::unique_ptr<Stream> first = device->NewStream().value();
  const std::unique_ptr<Stream> second = device->NewStream().value();
  SetFaults("cuMemsetD8Async fail:214");
  first->Zero(memory->data(), 8);
  SetFaults("");

  const int64_t copied = DoubleCount("host_to_device_bytes");
  const std::byte one{1};
  second->Copy({memory->data(), device.get()}, {&one}, 1);
  EXPECT_THAT(
      ErrorOf(second->Finish()),
      HasSubstr("on " + device->info().uuid + ", cuMemsetD8Async failed with CUDA_ERROR_ECC_UNCORRECTABLE"));
  EXPECT_EQ(device->status(), first->Finish());
  EXPECT_EQ(DoubleCount("host_to_device_bytes"), copied);
}

TEST(Gpu, LeavesCargoesForTheUsesThatFreeThemAndReusesThem) {
  SKIP_WITHOUT_GPUS(1);
  const std::shared_ptr<Gpu> gpu = OpenTestGpu(0, {.memory = 32 * kMiB});
  std::vector<DeviceBuffer> taken;
  for (const Gpu::Use use : {Gpu::Use::kStage, Gpu::Use::kReceive, Gpu::Use::kSend}) {
    const size_t before = taken.size();
    for (absl::StatusOr<DeviceBuffer> buffer; (buffer = gpu->TakeBuffer(use)).ok();) taken.push_back(*buffer);
    EXPECT_GE(taken.size(), before + 2);
  }
  EXPECT_EQ(gpu->device().Held(DeviceTag::kBuffer), 16 * kMiB);
  taken.clear();
  EXPECT_EQ(ErrorOf(gpu->TakeBuffer(Gpu::Use::kStage)), "");
  EXPECT_EQ(gpu->device().Held(DeviceTag::kBuffer), 16 * kMiB);
}

TEST(Gpu, GivesTurnsWhileTheDriverIsSlowToAllocateAndForgetsACargoThatFailed) {
  SKIP_WITHOUT_DOUBLES();
  const std::shared_ptr<Gpu> gpu = OpenTestGpu(0, {.memory = 20 * kMiB});  // Room to stow one.
  SetFaults("cuMemCreate fail:2");
  EXPECT_THAT(ErrorOf(gpu->TakeBuffer(Gpu::Use::kStage)), HasSubstr("CUDA_ERROR_OUT_OF_MEMORY"));

  SetFaults("cuMemSetAccess hang");
  const int64_t mapped = DoubleCount("mapped_bytes");
  auto buffer = std::async(std::launch::async, [&] { return gpu->TakeBuffer(Gpu::Use::kStage); });
  const Time deadline = Clock::now() + std::chrono::seconds(10);
  EXPECT_TRUE(PollUntil(deadline, [&] { return DoubleCount("mapped_bytes") > mapped; }).value());
  auto turn = std::async(std::launch::async, [&] { return gpu->TakeTurn(Gpu::Use::kSend, deadline); });
  EXPECT_EQ(turn.wait_until(deadline), std::future_status::ready);
  SetFaults("");
  EXPECT_EQ(ErrorOf(buffer.get()), "");
}

using DriverTest = FreshProcessTest;

TEST_F(DriverTest, WithoutALibraryEachCallSaysSo) {
  if (BuiltWithCuda().empty()) GTEST_SKIP() << "The build has no CUDA.";
  const auto ask = [] {
    SetVariable("WEIGHTSYNC_CUDA_LIBRARY", "libcuda-missing.so");
    SetVariable("WEIGHTSYNC_NCCL_LIBRARY", "libm.so.6");
    ExitSaying(ErrorOf(DriverVersion()) + ErrorOf(OpenDevice("GPU-0", 0)) + ErrorOf(NcclVersion()));
  };
  EXPECT_EXIT(
      ask(), ExitedWithCode(0),
      "(the agent cannot load the CUDA driver: libcuda-missing.so.*){2}libm.so.6 is too old: it has no "
      "ncclGetVersion");
}

TEST_F(DriverTest, WithoutADeviceItGivesTheDriversError) {
  SKIP_WITHOUT_DOUBLES();
  const auto ask = [] {
    SetVariable("CUDA_DOUBLE_DEVICES", "");
    ExitSaying(ErrorOf(ListDevices()));
  };
  EXPECT_EXIT(ask(), ExitedWithCode(0), "cuInit failed with CUDA_ERROR_NO_DEVICE");
}

TEST_F(DriverTest, AKernelsFaultBecomesTheDevicesStatus) {
  SKIP_WITHOUT_DOUBLES();
  const auto run = [] {
    const std::shared_ptr<Gpu> gpu = OpenTestGpu();
    SetFaults("kernel fail");
    gpu->kernels().Fingerprint(ConstView::Dense(gpu->zeros()->data(), 1, {8}, &gpu->device()), {0}, 0);
    ExitSaying(ErrorOf(gpu->device().status()));
  };
  EXPECT_EXIT(run(), ExitedWithCode(0), "a kernel or a copy failed with CUDA_ERROR_ILLEGAL_ADDRESS");
}

TEST_F(DriverTest, TheWatchdogEndsAProcessWhoseCallHangs) {
  SKIP_WITHOUT_DOUBLES();
  const auto hang = [] {
    const std::shared_ptr<Device> device = OpenTestDevice();
    Watchdog::SetLimit(1);
    SetFaults("cuMemCreate hang");
    ExitSaying(ErrorOf(device->Allocate(DeviceTag::kBuffer, 1)));
  };
  EXPECT_EXIT(hang(), ExitedWithCode(kExitWatchdog), "cuMemCreate has not returned for 1 s");
}

}  // namespace
}  // namespace weightsync::device
