// Every kind of Window, as the agent and a rank use it.

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "agent/executor/executor.h"
#include "agent/executor/parser.h"
#include "agent/kernels/elements.h"
#include "agent/plan/piece.h"
#include "agent/window/batch.h"
#include "common/status.h"
#include "tests/agent/device/support.h"

namespace weightsync::window {
namespace {

// A window as a rank maps it. `uuid` is empty for one on the host.
class RankMapping {
 public:
  RankMapping(const std::string& uuid, int descriptor, int64_t bytes) : bytes_(bytes) {
    if (uuid.empty()) {
      data_ =
          static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0));
    } else {
      device_ = device::OpenDevice(uuid, 0).value();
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
  std::shared_ptr<device::DeviceMemory> memory_;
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
  int64_t Held() const {
    return gpu_ != nullptr ? device()->Held(device::DeviceTag::kWindow) : ledger_.Held("sync");
  }

  static Region Rows(int64_t first, int64_t count) {
    return {0, {{first, 0}, {count, kRowBytes / 2}}, {.name = "bfloat16", .width = 2}};
  }

  // Carries out a batch as the agent and a rank do. The rank holds one dense shard, and its executor is the
  // CPU's, which works on a copy of the device window.
  absl::Status RunBatch(std::vector<Step> steps, std::vector<std::byte>& shard) const {
    Batch batch;
    for (Step& step : steps)
      EXPECT_TRUE(batch.TryAdd(step, {host_window_->slot_bytes(), window().slot_bytes(), false}));
    RETURN_IF_ERROR(batch.Prepare(kSlot, *host_window_, device_window_.get()));

    const ws_shard shards[] = {
        {.address = reinterpret_cast<uint64_t>(shard.data()),
         .axes = 2,
         .type = static_cast<uint8_t>(list::Type::kBfloat16),
         .width = 2,
         .axis = {{std::ssize(shard) / kRowBytes, kRowBytes / 2}, {kRowBytes / 2, 1}}}};
    executor::Scope scope{true, shards};
    scope.memories[list::kHostWindow] = {host_window_->Slot(0), host_window_->bytes(), true};
    std::vector<std::byte> copy =
        gpu_ != nullptr ? RankMapping(window()).Read(0, window().bytes()) : std::vector<std::byte>();
    scope.memories[list::kDeviceWindow] = {copy.data(), std::ssize(copy), true};
    for (const Step& step : batch.steps()) {
      if (step.arena != nullptr)
        scope.memories[step.arena->number] = {step.arena->data, step.arena->bytes, step.arena->writable};
    }
    executor::ParsedList list;
    ParseList(scope, list::kHostWindow, kSlot * host_window_->slot_bytes() + batch.list_offset(),
              batch.list_bytes(), list);
    executor::CreateCpuExecutor()->Run(list.tasks, *list.memory);
    for (int64_t i = 0; i < std::ssize(list.tasks); ++i) {
      list.tasks[i].result.done = 1;
      kernels::StoreElement(list.tasks[i].result, list.results, i);
    }
    if (gpu_ != nullptr) RankMapping(window()).Write(0, copy);
    return batch.Collect(kSlot, *host_window_, device_window_.get(), "the rank");
  }

  memory::Ledger ledger_{256 * kMiB};
  std::unique_ptr<Window> host_window_ = CreateHostWindow({ledger_, "sync"}, "rank", 2).value();
  std::shared_ptr<Gpu> gpu_;
  std::unique_ptr<Window> device_window_;
};

TEST_P(WindowTest, HasSlotsEndToEndThatHoldABlockAndItsList) {
  EXPECT_GE(window().slots(), 2);
  EXPECT_GE(window().slot_bytes(), kBlockBytes + 2 * list::StepBytes(list::kMaxAxes));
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
          EXPECT_TRUE(kernels::CpuKernels().Equal(contents.view, whole.Sub(region.box)));
          EXPECT_EQ(contents.fingerprint,
                    kernels::CpuKernels().Fingerprint(whole.Sub(region.box), region.box.offset, 9));
          return absl::OkStatus();
        }));
  }
  EXPECT_EQ(RunBatch(steps, shard), absl::OkStatus());
  EXPECT_EQ(used, 4);
}

TEST_P(WindowTest, RowsGoFromOneRankThroughATwinToAnother) {
  const auto stored = std::make_shared<std::vector<std::byte>>(200 * kRowBytes);
  const Box columns = {{0, 5}, Rows(0, 100).box.extent};
  std::vector<std::pair<ConstView, std::shared_ptr<const void>>> twins = {
      {ConstView::Dense(stored->data(), 2, columns.extent), stored},
      {ConstView::Dense(stored->data(), 2, {100, kRowBytes}).Sub(columns), stored}};
  for (const memory::Sharing sharing : {memory::Sharing::kReadOnly, memory::Sharing::kWritable}) {
    const Bytes arena =
        memory::MapArena({ledger_, "sync"}, Tag::kStore, "store", 200 * kRowBytes, sharing).value();
    twins.emplace_back(ConstView::Dense(arena.get(), 2, {100, kRowBytes}).Sub(columns), arena);
  }
  const DeviceBuffer buffer = gpu_ != nullptr ? gpu_->TakeBuffer(Gpu::Use::kStage).value() : nullptr;
  if (buffer != nullptr)
    twins.emplace_back(ConstView::Dense(buffer->data(), 2, columns.extent, device()), buffer);

  uint64_t seed = 0;
  for (const auto& twin : twins) {
    uint64_t sum = 0;
    const auto copies = [&](list::Op op) {
      std::vector<Step> steps;
      for (const Region& region : {Rows(0, 10), Rows(10, 7), Rows(50, 50), Rows(17, 33)}) {
        Step& step = steps.emplace_back(Step::With(op, region, twin.first.Sub(region.box), twin.second));
        step.keys = {region.box.offset, 9};
        step.use = [&sum](const Contents& contents) { return sum += contents.fingerprint, absl::OkStatus(); };
      }
      return steps;
    };
    std::vector<std::byte> trainer = RandomBytes(100 * kRowBytes, ++seed);
    std::vector<std::byte> engine(trainer.size());
    const uint64_t expected =
        kernels::CpuKernels().Fingerprint(ConstView::Dense(trainer.data(), 2, columns.extent), {0, 0}, 9);
    ASSERT_EQ(RunBatch(copies(list::Op::kRead), trainer), absl::OkStatus());
    EXPECT_EQ(std::exchange(sum, 0), expected);
    WriteBytes(device(), window().Slot(kSlot), RandomBytes(200 * kRowBytes, 0));
    ASSERT_EQ(RunBatch(copies(list::Op::kWrite), engine), absl::OkStatus());
    EXPECT_EQ(sum, expected);
    EXPECT_TRUE(engine == trainer) << "twin " << seed;
  }
}

TEST_P(WindowTest, AStepsErrorEndsTheBatch) {
  std::vector<std::byte> shard = RandomBytes(30 * kRowBytes, 1);
  const auto failing = [](const char* text) {
    return [text](const Contents&) { return absl::AbortedError(text); };
  };
  EXPECT_EQ(ErrorOf(RunBatch({Step::Read(Rows(0, 10), std::nullopt, nullptr),
                              Step::Read(Rows(10, 10), std::nullopt, failing("seen")),
                              Step::Read(Rows(20, 10), std::nullopt, failing("too late"))},
                             shard)),
            "seen");
}

INSTANTIATE_TEST_SUITE_P(Windows, WindowTest, testing::Values("Host", "Device"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace weightsync::window
