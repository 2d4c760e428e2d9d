#include "tests/doubles/test_gpu.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <random>

#include "tests/doubles/cuda_double.h"

namespace weightsync {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): the environment is set before main.

// Null in a build without CUDA.
#ifdef WEIGHTSYNC_DOUBLES
constexpr const char* kDoublesFolder = WEIGHTSYNC_DOUBLES;
#else
constexpr const char* kDoublesFolder = nullptr;
#endif

const char* FaultsPath() { return std::getenv("CUDA_DOUBLE_FAULTS"); }

class DoublesListener final : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    std::remove(FaultsPath());
    EXPECT_EQ(TakeViolations(), 0) << "The test broke the contract of CUDA or NCCL, as stderr says.";
  }
};

const bool on_doubles = [] {
  const char* real = std::getenv("WEIGHTSYNC_TEST_GPU");
  const char* folder = real != nullptr && std::strcmp(real, "1") == 0 ? nullptr : kDoublesFolder;
  if (folder == nullptr) return false;
  setenv("WEIGHTSYNC_CUDA_LIBRARY", (std::string(folder) + "/libcuda_double.so").c_str(), 1);
  setenv("WEIGHTSYNC_NCCL_LIBRARY", (std::string(folder) + "/libnccl_double.so").c_str(), 1);
  setenv("CUDA_DOUBLE_DEVICES", "0,1,2,3", 1);
  // The child of a death test keeps its parent's file, which the parent removes.
  const std::string faults = testing::TempDir() + "weightsync-faults-" + std::to_string(getpid());
  if (std::getenv("WEIGHTSYNC_TEST_FAULTS") == nullptr) setenv("WEIGHTSYNC_TEST_FAULTS", faults.c_str(), 1);
  setenv("CUDA_DOUBLE_FAULTS", std::getenv("WEIGHTSYNC_TEST_FAULTS"), 1);
  testing::UnitTest::GetInstance()->listeners().Append(new DoublesListener);
  return true;
}();

void* CudaDouble() {
  static void* const library = dlopen(std::getenv("WEIGHTSYNC_CUDA_LIBRARY"), RTLD_NOW | RTLD_LOCAL);
  return library;
}

// NOLINTEND(concurrency-mt-unsafe)

void CopyAndWait(Device& device, device::Place to, device::Place from, int64_t bytes) {
  const std::unique_ptr<device::Stream> stream = device.NewStream().value();
  stream->Copy(to, from, bytes);
  EXPECT_EQ(stream->Finish(), absl::OkStatus());
}

}  // namespace

bool OnDoubles() { return on_doubles; }

std::string LackOfGpus(int count) {
  const absl::StatusOr<std::vector<device::DeviceInfo>> devices = device::ListDevices();
  if (devices.ok() && std::ssize(*devices) >= count) return "";
  EXPECT_FALSE(OnDoubles()) << "The doubles have too few devices: " << devices.status();
  return devices.ok() ? "It needs " + std::to_string(count) + " GPUs."
                      : "There is no GPU: " + std::string(devices.status().message());
}

std::string TestGpuUuid(int index) { return device::ListDevices().value().at(index).uuid; }

std::shared_ptr<Gpu> OpenTestGpu(int index, const gpu::GpuLimits& limits, const gpu::GpuSupport& support) {
  static std::mutex mutex;
  static auto* const contexts = new std::map<int, std::shared_ptr<Device>>;
  const std::lock_guard lock(mutex);
  if (!contexts->contains(index)) contexts->emplace(index, device::OpenDevice(TestGpuUuid(index), 0).value());
  return Gpu::Open(TestGpuUuid(index), limits, support).value();
}

void WriteBytes(Device* device, std::byte* to, std::span<const std::byte> bytes) {
  if (device != nullptr) return CopyAndWait(*device, {to, device}, {bytes.data()}, std::ssize(bytes));
  std::memcpy(to, bytes.data(), bytes.size());
}

std::vector<std::byte> ReadBytes(Device* device, const std::byte* from, int64_t bytes) {
  if (device == nullptr) return {from, from + bytes};
  std::vector<std::byte> read(bytes);
  CopyAndWait(*device, {read.data()}, {from, device}, bytes);
  return read;
}

std::vector<std::byte> RandomBytes(int64_t bytes, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<std::byte> made(bytes);
  for (int64_t i = 0; i < bytes; i += 8) {
    const uint64_t word = random();
    std::memcpy(&made[i], &word, std::min<int64_t>(8, bytes - i));
  }
  return made;
}

void SetFaults(const std::string& faults) {
  const std::string draft = std::string(FaultsPath()) + ".new";
  std::FILE* const file = std::fopen(draft.c_str(), "w");
  ASSERT_NE(file, nullptr) << draft;
  std::fputs(faults.c_str(), file);
  std::fclose(file);
  std::rename(draft.c_str(), FaultsPath());
}

int64_t DoubleCount(const char* counter) {
  const int64_t count =
      reinterpret_cast<decltype(&cuda_double_count)>(dlsym(CudaDouble(), "cuda_double_count"))(counter);
  EXPECT_GE(count, 0) << "There is no counter " << counter;
  return count;
}

int64_t TakeViolations() {
  static int64_t taken = 0;
  const int64_t now = DoubleCount("violations");
  return now - std::exchange(taken, now);
}

}  // namespace weightsync
