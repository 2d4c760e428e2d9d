// Every kind of Window, as the agent and a rank use it.

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "agent/kernels/marks.h"
#include "agent/plan/piece.h"
#include "agent/window/step.h"
#include "common/status.h"
#include "tests/agent/device/support.h"

namespace weightsync {
namespace {

// A window as a rank maps it. `uuid` is empty for one on the host.
class RankMapping {
 public:
  RankMapping(const std::string& uuid, int descriptor, int64_t bytes) : bytes_(bytes) {
    if (uuid.empty()) {
      data_ =
          static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0));
    } else {
      device_ = OpenDevice(uuid, 0).value();
      memory_ = device_->Import(descriptor, bytes).value();
      data_ = memory_->data();
    }
  }
  explicit RankMapping(const Window& window)
      : RankMapping(UuidOf(window), window.descriptor(), window.bytes()) {}
  ~RankMapping() {
    if (device_ == nullptr) munmap(data_, bytes_);
  }

  static std::string UuidOf(const Window& window) {
    return window.gpu() != nullptr ? window.gpu()->uuid() : "";
  }

  void Write(int64_t offset, std::span<const std::byte> bytes) const {
    WriteBytes(device_.get(), data_ + offset, bytes);
  }
  std::vector<std::byte> Read(int64_t offset, int64_t bytes) const {
    return ReadBytes(device_.get(), data_ + offset, bytes);
  }

 private:
  const int64_t bytes_;
  std::shared_ptr<Device> device_;
  std::shared_ptr<DeviceMemory> memory_;
  std::byte* data_;
};

class WindowTest : public testing::TestWithParam<std::string> {
 protected:
  static constexpr int kSlot = 1;
  static constexpr int64_t kRowBytes = 96;

  void SetUp() override {
    if (GetParam() == "Host") return;
    SKIP_WITHOUT_GPUS(1);
    gpu_ = OpenTestGpu(0, {.memory = 64 * kMiB});
    device_window_ = CreateDeviceWindow(gpu_, host_window_->slots()).value();
  }

  const Window& window() const { return gpu_ != nullptr ? *device_window_ : *host_window_; }
  Device* device() const { return gpu_ != nullptr ? &gpu_->device() : nullptr; }
  int64_t Held() const { return gpu_ != nullptr ? device()->Held(DeviceTag::kWindow) : ledger_.Held("sync"); }

  static Region Rows(int64_t first, int64_t count) {
    return {0, {{first, 0}, {count, kRowBytes / 2}}, {.name = "bfloat16", .width = 2}};
  }

  // Carries out a batch as the agent and a rank do. The rank holds one dense shard.
  absl::Status RunBatch(const std::vector<Step>& steps, std::vector<std::byte>& shard) const {
    RETURN_IF_ERROR(WorkOn(steps, false, kSlot, *host_window_, device_window_.get()));
    for (const ListedCopy& copy : ListCopies(steps, gpu_ != nullptr)) {
      const bool on_device = copy.op == pb::Batch::DEVICE_FILL || copy.op == pb::Batch::DEVICE_DRAIN;
      const Window& used = on_device ? *device_window_ : *host_window_;
      const int64_t offset = kSlot * used.slot_bytes() + copy.offset;
      const auto rows = std::span(shard).subspan(copy.region.box.offset[0] * kRowBytes, copy.region.bytes());
      if (copy.op == pb::Batch::FILL || copy.op == pb::Batch::DEVICE_FILL) {
        RankMapping(used).Write(offset, rows);
      } else {
        WriteBytes(nullptr, rows.data(), RankMapping(used).Read(offset, std::ssize(rows)));
      }
    }
    return WorkOn(steps, true, kSlot, *host_window_, device_window_.get());
  }

  Ledger ledger_{256 * kMiB};
  std::unique_ptr<Window> host_window_ = CreateHostWindow({ledger_, "sync"}, "rank", 2).value();
  std::shared_ptr<Gpu> gpu_;
  std::unique_ptr<Window> device_window_;
};

TEST_P(WindowTest, HasSlotsEndToEndThatHoldABlockAndItsMarks) {
  EXPECT_GE(window().slots(), 2);
  EXPECT_GE(window().slot_bytes(), kBlockBytes + MarkBytes(kBlockBytes));
  EXPECT_LE(window().slots() * window().slot_bytes(), window().bytes());
  for (int slot = 0; slot < window().slots(); ++slot)
    EXPECT_EQ(window().Slot(slot) - window().Slot(0), slot * window().slot_bytes());
  EXPECT_EQ(window().device(), device());
}

TEST_P(WindowTest, ShowsARankOnlyZerosAtFirst) {
  const std::vector<std::byte> zeros(window().bytes());
  EXPECT_EQ(std::memcmp(RankMapping(window()).Read(0, window().bytes()).data(), zeros.data(), zeros.size()),
            0);
}

TEST_P(WindowTest, IsCountedUntilItIsDestroyedAndARanksMappingOutlivesIt) {
  EXPECT_EQ(Held(), window().bytes());
  const RankMapping rank(window());
  host_window_.reset();
  device_window_.reset();
  EXPECT_EQ(Held(), 0);
  const std::vector<std::byte> bytes = RandomBytes(100, 1);
  rank.Write(0, bytes);
  EXPECT_EQ(rank.Read(0, 100), bytes);
}

constexpr int kRankDescriptor = 100;
constexpr int64_t kEchoBytes = 4096;

// The other process of the next test. It finds the window's first bytes, and answers in its last.
TEST(RankProcess, DISABLED_Answers) {
  const std::vector<std::string> arguments = testing::internal::GetArgvs();
  ASSERT_GE(arguments.size(), 3);
  const int64_t bytes = std::stoll(arguments[2]);
  setenv("CUDA_DOUBLE_DEVICES", "1,0", 1);  // NOLINT(concurrency-mt-unsafe)
  const RankMapping rank(arguments[1], kRankDescriptor, bytes);
  ASSERT_EQ(rank.Read(0, kEchoBytes), RandomBytes(kEchoBytes, 1));
  rank.Write(bytes - kEchoBytes, RandomBytes(kEchoBytes, 2));
}

TEST_P(WindowTest, CarriesBytesToAndFromAnotherProcess) {
  WriteBytes(device(), window().Slot(0), RandomBytes(kEchoBytes, 1));
  std::string arguments[] = {testing::internal::GetArgvs().front(), RankMapping::UuidOf(window()),
                             std::to_string(window().bytes()),      "--gtest_filter=RankProcess.*",
                             "--gtest_also_run_disabled_tests",     "--gtest_brief=1"};
  std::vector<char*> argv;
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, window().descriptor(), kRankDescriptor);
  pid_t rank = 0;
  const int spawned = posix_spawn(&rank, argv.front(), &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  ASSERT_EQ(spawned, 0);
  int status = -1;
  waitpid(rank, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(ReadBytes(device(), window().Slot(0) + window().bytes() - kEchoBytes, kEchoBytes),
            RandomBytes(kEchoBytes, 2));
}

TEST_P(WindowTest, AReadGetsItsRowsAndTheirFingerprint) {
  std::vector<std::byte> shard = RandomBytes(100 * kRowBytes, 1);
  const auto whole = ConstView::Dense(shard.data(), 2, Rows(0, 100).box.extent);
  std::vector<Step> steps;
  int used = 0;
  for (const Region& region : {Rows(0, 10), Rows(10, 7), Rows(17, 2), Rows(60, 40)}) {
    steps.push_back(
        Step::Read(region, Step::Keys{region.box.offset, 9}, [&, region](const Contents& contents) {
          ++used;
          EXPECT_EQ(contents.view.device, device());
          EXPECT_TRUE(contents.kernels.Equal(contents.view, whole.Sub(region.box)));
          EXPECT_EQ(contents.fingerprint,
                    CpuKernels().Fingerprint(whole.Sub(region.box), region.box.offset, 9));
          return absl::OkStatus();
        }));
  }
  EXPECT_EQ(RunBatch(steps, shard), absl::OkStatus());
  EXPECT_EQ(used, 4);
}

TEST_P(WindowTest, RowsGoFromOneRankThroughATwinToAnother) {
  const auto stored = std::make_shared<std::vector<std::byte>>(200 * kRowBytes);
  const Box columns = {{0, 5}, Rows(0, 100).box.extent};
  std::vector<ConstView> twins = {ConstView::Dense(stored->data(), 2, columns.extent),
                                  ConstView::Dense(stored->data(), 2, {100, kRowBytes}).Sub(columns)};
  const Cargo cargo = gpu_ != nullptr ? gpu_->TakeCargo(Gpu::Use::kStow).value() : nullptr;
  if (cargo != nullptr) twins.push_back(ConstView::Dense(cargo->data(), 2, columns.extent, device()));

  uint64_t seed = 0;
  for (const ConstView& twin : twins) {
    const auto copies = [&](pb::Batch::Op op) {
      std::vector<Step> steps;
      for (const Region& region : {Rows(0, 10), Rows(10, 7), Rows(50, 50), Rows(17, 33)})
        steps.push_back(Step::Copy(op, region, twin.Sub(region.box), stored));
      return steps;
    };
    std::vector<std::byte> trainer = RandomBytes(100 * kRowBytes, ++seed);
    std::vector<std::byte> engine(trainer.size());
    ASSERT_EQ(RunBatch(copies(pb::Batch::FILL), trainer), absl::OkStatus());
    EXPECT_TRUE(window().kernels().Equal(twin, ConstView::Dense(trainer.data(), 2, columns.extent)));
    WriteBytes(device(), window().Slot(kSlot), RandomBytes(200 * kRowBytes, 0));
    ASSERT_EQ(RunBatch(copies(pb::Batch::DRAIN), engine), absl::OkStatus());
    EXPECT_TRUE(engine == trainer) << "twin " << seed;
  }
}

TEST_P(WindowTest, AStepThatNeedsHostMemoryGetsItAmongOthersAndItsErrorEndsTheBatch) {
  std::vector<std::byte> shard = RandomBytes(30 * kRowBytes, 1);
  const auto on_host = [&](std::byte* data) {
    return std::memcmp(data, &shard[10 * kRowBytes], 10 * kRowBytes) == 0 ? absl::AbortedError("seen")
                                                                          : absl::OkStatus();
  };
  const auto too_late = [](const Contents&) { return absl::InternalError("too late"); };
  EXPECT_EQ(ErrorOf(RunBatch({Step::Read(Rows(0, 10), std::nullopt, nullptr),
                              {.op = pb::Batch::FILL, .region = Rows(10, 10), .work = on_host},
                              Step::Read(Rows(20, 10), std::nullopt, too_late)},
                             shard)),
            "seen");
}

INSTANTIATE_TEST_SUITE_P(Windows, WindowTest, testing::Values("Host", "Device"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace weightsync
