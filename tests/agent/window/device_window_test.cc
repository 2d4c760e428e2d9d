#include "agent/window/window.h"
#include "tests/agent/device/support.h"

namespace weightsync::window {
namespace {

using testing::HasSubstr;

TEST(DeviceWindow, HasSmallerSlotsOnAGpuThatIsNearlyFullAndFailsOnOneThatIsFull) {
  SKIP_WITHOUT_GPUS(1);
  const std::shared_ptr<Gpu> gpu = OpenTestGpu(0, {.memory = 256 * kMiB});
  Device& device = gpu->device();
  EXPECT_EQ(CreateDeviceWindow(gpu, 2).value()->slot_bytes(), gpu->unit_bytes());

  const int64_t room = device.limit() - device.Held(device::DeviceTag::kScratch);
  const std::shared_ptr<device::DeviceMemory> others =
      device.Allocate(device::DeviceTag::kBuffer, room - 6 * kMiB).value();
  const std::unique_ptr<Window> window = CreateDeviceWindow(gpu, 2).value();
  EXPECT_EQ(window->slot_bytes(), 2 * kMiB);
  EXPECT_THAT(ErrorOf(CreateDeviceWindow(gpu, 2)), HasSubstr("--device-memory-limit"));
}

TEST(DeviceWindow, IsNotMadeOnAGpuThatFailedItsWindowTest) {
  SKIP_WITHOUT_GPUS(1);
  const std::shared_ptr<Gpu> gpu = OpenTestGpu(0, {}, {.windows = absl::UnavailableError("unfit")});
  EXPECT_EQ(ErrorOf(CreateDeviceWindow(gpu, 2)), "unfit");
}

TEST(DeviceWindow, ADeniedExportOrImportGivesItsCauseAndSparesTheDevice) {
  SKIP_WITHOUT_DOUBLES();
  const std::shared_ptr<Gpu> gpu = OpenTestGpu(0, {.memory = 64 * kMiB});
  SetFaults("cuMemExportToShareableHandle fail:800");
  EXPECT_THAT(ErrorOf(CreateDeviceWindow(gpu, 2)), HasSubstr("CUDA_ERROR_NOT_PERMITTED"));
  EXPECT_EQ(gpu->device().Held(device::DeviceTag::kWindow), 0);

  SetFaults("cuMemImportFromShareableHandle fail:800");
  const std::unique_ptr<Window> window = CreateDeviceWindow(gpu, 2).value();
  EXPECT_THAT(ErrorOf(gpu->device().Import(window->descriptor(), window->bytes())),
              HasSubstr("cuMemImportFromShareableHandle failed with CUDA_ERROR_NOT_PERMITTED"));
  EXPECT_EQ(gpu->device().status(), absl::OkStatus());
}

}  // namespace
}  // namespace weightsync::window
