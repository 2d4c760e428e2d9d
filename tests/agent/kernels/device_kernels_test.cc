// What the conformance suite's views are too small or too few to reach on a device, against the CPU's
// kernels.

#include <thread>

#include "tests/agent/kernels/placed_kernels.h"
#include "tests/agent/kernels/reference.h"
#include "tests/doubles/test_gpu.h"

namespace weightsync::kernels {
namespace {

struct LargeShape {
  const char* what;
  int width;
  Dims extent;
  Dims padded;
};

std::vector<LargeShape> LargeShapes() {
  return {{"one long row", 4, {600'001}, {600'001}},
          {"many tiles each way", 2, {131, 4200}, {131, 4208}},
          {"long rows of wide elements", 8, {2, 140'001}, {2, 140'003}},
          {"a vector for each element, and so the most tiles", 1, {(1 << 19) + 5, 1}, {0, 2}},
          {"the longest axis in the middle", 2, {3, 700, 2, 24}, {3, 701, 3, 24}}};
}

class LargeViewTest : public testing::TestWithParam<int> {};

TEST_P(LargeViewTest, EachKernelAgreesWithTheCpus) {
  SKIP_WITHOUT_GPUS(1);
  const Kernels& cpu = CpuKernels();
  const std::unique_ptr<Kernels> device = PlaceViews(OpenTestGpu(), kPlacements[GetParam()]);
  for (const LargeShape& shape : LargeShapes()) {
    SCOPED_TRACE(shape.what);
    const Dims strides = View::Dense(nullptr, shape.width, shape.padded).strides;
    const auto view = [&](std::vector<std::byte>& bytes) {
      return View{bytes.data(), shape.width, shape.extent, strides};
    };
    std::vector<std::byte> now = RandomBytes(shape.extent[0] * strides[0] * shape.width, 1);
    std::vector<std::byte> base = RandomBytes(std::ssize(now), 2);
    const ConstView newer = view(now).AsConst();

    const Dims origin(shape.extent.size(), 77);
    EXPECT_EQ(device->Fingerprint(newer, origin, 5), cpu.Fingerprint(newer, origin, 5));

    std::vector<std::byte> wanted = base;
    cpu.Copy(view(wanted), newer);
    std::vector<std::byte> copied = base;
    device->Copy(view(copied), newer);
    EXPECT_EQ(std::memcmp(copied.data(), wanted.data(), wanted.size()), 0);
  }
  EXPECT_EQ(device->status(), absl::OkStatus());
}

INSTANTIATE_TEST_SUITE_P(Device, LargeViewTest, testing::Values(0, 2),
                         [](const auto& info) { return kPlacements[info.param].name; });

// The same bytes on the host and on a device.
class DeviceKernelsTest : public testing::Test {
 protected:
  static constexpr int64_t kBytes = 1 << 20;

  void SetUp() override {
    SKIP_WITHOUT_GPUS(1);
    gpu_ = OpenTestGpu();
    memory_ = gpu_->device().Allocate(device::DeviceTag::kBuffer, kBytes).value();
    WriteBytes(&gpu_->device(), memory_->data(), bytes_);
  }

  ConstView OnHost(int64_t offset, const Dims& extent) const {
    return ConstView::Dense(&bytes_[offset], 2, extent);
  }
  ConstView OnDevice(int64_t offset, const Dims& extent) const {
    return ConstView::Dense(memory_->data() + offset, 2, extent, &gpu_->device());
  }

  const std::vector<std::byte> bytes_ = RandomBytes(kBytes, 3);
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<device::DeviceMemory> memory_;
};

TEST_F(DeviceKernelsTest, FingerprintsMoreViewsThanOneLaunchTakesAndKeepsTheirOrder) {
  std::vector<Keyed> mixed;
  std::vector<Keyed> on_host;
  for (int64_t i = 0; i < 1000; ++i) {
    const Dims extent = {i == 9 ? 3000 : 1 + i % 7, 1 + i % 50};
    on_host.push_back({OnHost(6 * i, extent), {i, 2 * i}, static_cast<uint64_t>(i)});
    mixed.push_back(on_host.back());
    if (i % 5 != 0) mixed.back().view = OnDevice(6 * i, extent);
  }
  EXPECT_EQ(gpu_->kernels().FingerprintAll(mixed), CpuKernels().FingerprintAll(on_host));
}

TEST_F(DeviceKernelsTest, MoreThreadsThanLaunchersEachGetTheirOwnResults) {
  constexpr int kWorkers = 7;
  std::vector<std::jthread> workers;
  workers.reserve(kWorkers);
  for (int worker = 0; worker < kWorkers; ++worker) {
    workers.emplace_back([this, worker] {
      const Dims extent = {1000 + worker};
      for (int64_t offset = 2; offset < 40; offset += 2) {
        EXPECT_EQ(gpu_->kernels().Fingerprint(OnDevice(offset, extent), {0}, worker),
                  reference::Fingerprint(OnHost(offset, extent), {0}, worker));
      }
    });
  }
}

TEST_F(DeviceKernelsTest, CopiesToAndFromAnotherDeviceWhetherOrNotTheyAreLinked) {
  SKIP_WITHOUT_GPUS(2);
  const std::shared_ptr<Gpu> other = OpenTestGpu(1);
  const Box columns = {{0, 3}, {20, 40}};
  for (const bool shared : {false, true}) {
    const std::shared_ptr<device::DeviceMemory> there =
        device::AllocateZeros(other->device(), device::DeviceTag::kBuffer, kBytes).value();
    if (shared) there->ShareWith(gpu_->device());
    const auto to = View::Dense(there->data(), 2, columns.extent, &other->device());
    (shared ? gpu_ : other)->kernels().Copy(to, OnDevice(0, {20, 50}).Sub(columns));
    EXPECT_EQ(other->kernels().Fingerprint(to.AsConst(), {0, 0}, 1),
              reference::Fingerprint(OnHost(0, {20, 50}).Sub(columns), {0, 0}, 1));
  }
  EXPECT_EQ(gpu_->kernels().status(), absl::OkStatus());
  EXPECT_EQ(other->kernels().status(), absl::OkStatus());
}

TEST_F(DeviceKernelsTest, AFailedLaunchBecomesTheKernelsStatus) {
  SKIP_WITHOUT_DOUBLES();
  SetFaults("cuLaunchKernel fail:719");
  EXPECT_EQ(gpu_->kernels().Fingerprint(OnDevice(2, {1000}), {0}, 1), 0);
  EXPECT_NE(gpu_->kernels().status().message().find("CUDA_ERROR_LAUNCH_FAILED"), std::string::npos);
}

}  // namespace
}  // namespace weightsync::kernels
