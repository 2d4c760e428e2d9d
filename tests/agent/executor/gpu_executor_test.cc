#include <cuda.h>
#include <dlfcn.h>
#include <gmock/gmock.h>

#include <cstring>

#include "agent/executor/cuda/batch.h"
#include "tests/agent/device/support.h"
#include "tests/agent/executor/gpu_rig.h"
#include "tests/agent/executor/scenario.h"
#include "tests/doubles/cuda_double.h"
#include "tests/fixture_folder.h"

// The function of that name in the driver under test.
#define DRIVER_FUNCTION(name) reinterpret_cast<decltype(&::name)>(dlsym(TestDriver().library, #name))

namespace weightsync::executor {
namespace {

using list::Op;
using testing::ExitedWithCode;
using testing::HasSubstr;
using testing::ThrowsMessage;

// The driver under test, but for a double of cuMemHostRegister that always fails.
DriverLookup DriverThatCannotPin() {
  const auto find = [](void* library, const char* name) {
    const decltype(&cuMemHostRegister) refuse = [](void*, size_t, unsigned int) {
      return CUDA_ERROR_NOT_SUPPORTED;
    };
    return std::strcmp(name, "cuMemHostRegister_v2") == 0 ? reinterpret_cast<void*>(refuse)
                                                          : dlsym(library, name);
  };
  return {find, TestDriver().library};
}

Backend GpuBackend(const char* name, bool device_window, DriverLookup (*driver)()) {
  return {name, [=] {
            return LackOfGpus(1).empty() ? std::make_unique<GpuRig>(0, device_window, driver()) : nullptr;
          }};
}

INSTANTIATE_TEST_SUITE_P(Gpu, ExecutorTest,
                         testing::Values(GpuBackend("Pinned", false, TestDriver),
                                         GpuBackend("UnpinnedWithDeviceWindow", true, DriverThatCannotPin)),
                         testing::PrintToStringParamName());

// It uses every role's memory.
Scenario EveryOp() {
  Scenario scenario(7);
  for (int i = 0; i < 8; ++i) {
    for (const Op op : {Op::kFingerprint, Op::kRead, Op::kDiff, Op::kMarked, Op::kWrite, Op::kAdd, Op::kSet})
      scenario.Add({op, {20, 64}});
  }
  return scenario;
}

Scenario OneTask(Op op) {
  Scenario scenario(8);
  scenario.Add({op, {64, 4096}});
  return scenario;
}

// A scenario's memory, for a test that runs it by itself.
struct Placed {
  Placed(Rig& rig, const Scenario& scenario)
      : rig(rig), memories(scenario.Place(rig)), tasks(scenario.Bind(memories)) {}
  ~Placed() {
    for (const Memory& memory : memories) rig.Remove(memory);
  }

  void Run() { rig.executor().Run(tasks, memories[kWindow]); }
  int64_t HostBytes() const {
    return memories[kWindow].bytes + memories[kSlots].bytes + memories[kStore].bytes;
  }

  Rig& rig;
  const Scenario::Memories memories;
  std::vector<Task> tasks;
};

// How far each of the double's counters has moved since this was made.
class Counters {
 public:
  Counters() {
    for (const char* name : cuda_double::kCounterNames) before_[name] = DoubleCount(name);
  }
  int64_t operator[](const char* name) const { return DoubleCount(name) - before_.at(name); }

  void ExpectNothingHeld() const {
    for (const char* name : {"contexts", "streams", "allocated_bytes", "mapped_bytes", "registered_bytes"})
      EXPECT_EQ((*this)[name], 0) << name;
  }

 private:
  std::map<std::string, int64_t> before_;
};

TEST(GpuExecutorTest, NamesEachGpuAsTheAgentDoes) {
  SKIP_WITHOUT_GPUS(1);
  for (int ordinal = 0; ordinal < std::ssize(device::ListDevices().value()); ++ordinal)
    EXPECT_EQ(IdentifyGpu(TestDriver(), ordinal).uuid, TestGpuUuid(ordinal));
}

TEST(GpuExecutorTest, FindsTheNumaNodeOfABusId) {
  const FixtureFolder devices;
  devices.Write("0000:3b:00.0/numa_node", "12\n");
  devices.Write("0000:af:00.0/numa_node", "-1\n");
  EXPECT_EQ(NumaNodeOf(devices.path(), "0000:3B:00.0"), 12);
  EXPECT_EQ(NumaNodeOf(devices.path(), "0000:AF:00.0"), -1);
  EXPECT_EQ(NumaNodeOf(devices.path(), "0000:01:00.0"), -1);
}

TEST(GpuExecutorTest, LeavesTheThreadsContextAsItWas) {
  SKIP_WITHOUT_GPUS(1);
  GpuRig rig;
  Placed placed(rig, EveryOp());
  ASSERT_EQ(DRIVER_FUNCTION(cuCtxSetCurrent)(nullptr), CUDA_SUCCESS);
  CreateGpuExecutor(TestDriver(), 0)->Follow(nullptr);
  placed.Run();
  rig.executor().Forget(placed.memories[kWindow]);
  CUcontext current = nullptr;
  ASSERT_EQ(DRIVER_FUNCTION(cuCtxGetCurrent)(&current), CUDA_SUCCESS);
  EXPECT_EQ(current, nullptr);
}

TEST(GpuExecutorTest, RunsAfterWhatTheFollowedStreamHasQueued) {
  SKIP_WITHOUT_GPUS(1);
  GpuRig rig;
  const Scenario scenario = OneTask(Op::kRead);
  Placed placed(rig, scenario);
  const Memory& tensors = placed.memories[kTensors];
  const Bytes weights = rig.Fetch(tensors);
  WriteBytes(&rig.device(), tensors.data, Bytes(tensors.bytes));
  const std::unique_ptr<device::Stream> framework = rig.device().NewStream().value();
  framework->Copy({tensors.data, &rig.device()}, {weights.data()}, tensors.bytes);
  rig.executor().Follow(framework->Enter());
  placed.Run();
  ASSERT_EQ(framework->Finish(), absl::OkStatus());
  scenario.Compare(rig, placed.memories, placed.tasks);
}

TEST(GpuExecutorTest, SplitsAListThatOutgrowsItsTable) {
  SKIP_WITHOUT_GPUS(1);
  GpuRig rig;
  Scenario scenario(9);
  scenario.Add(
      {.op = Op::kFingerprint, .extent = {1 << 20, 1}, .elements = {list::Type::kBits, 1}, .keyed = false});
  scenario.Add({Op::kFingerprint, {3, 5}});
  Placed placed(rig, scenario);
  std::vector<Task> tasks(Batch::kRankTable.tiles / ((1 << 20) / kernel::kTileRows), placed.tasks[0]);
  tasks.push_back(placed.tasks[1]);
  rig.executor().Run(tasks, placed.memories[kWindow]);
  scenario.Compare(rig, placed.memories, std::span(tasks).last(2));
}

TEST(GpuExecutorTest, ServesMoreUnpinnedMemoryThanItsBounceBufferHolds) {
  SKIP_WITHOUT_GPUS(1);
  GpuRig rig(0, false, DriverThatCannotPin());
  EXPECT_EQ(rig.executor().unpinned(), "");
  Scenario scenario(10);
  for (int64_t i = 0; i <= Batch::kBounceBytes / list::kMaxStepBytes; ++i) {
    scenario.Add({.op = i % 2 == 0 ? Op::kWrite : Op::kRead,
                  .extent = {list::kMaxStepBytes / 8},
                  .elements = {list::Type::kBits, 8},
                  .keyed = false,
                  .repeats_box = i > 0});
  }
  scenario.Check(rig);
  EXPECT_THAT(rig.executor().unpinned(), HasSubstr("cuMemHostRegister failed with CUDA_ERROR_NOT_SUPPORTED"));
}

TEST(GpuExecutorTest, RefusesADeviceWindowThatItDidNotImport) {
  SKIP_WITHOUT_GPUS(1);
  GpuRig rig(0, true);
  Placed placed(rig, EveryOp());
  EXPECT_THAT([&] { CreateGpuExecutor(TestDriver(), 0)->Run(placed.tasks, placed.memories[kWindow]); },
              ThrowsMessage<Failure>(HasSubstr("the device window is on another GPU")));
}

TEST(GpuExecutorTest, NamesTheFunctionThatAnOldDriverLacks) {
  const DriverLookup empty{[](void*, const char*) -> void* { return nullptr; }, nullptr};
  EXPECT_THAT([&] { CreateGpuExecutor(empty, 0); },
              ThrowsMessage<Failure>("NVIDIA's driver is too old: it has no cuInit."));
}

// These need the double's counters or its faults.
class GpuExecutorOnDoubleTest : public FreshProcessTest {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_DOUBLES();
    rig_ = std::make_unique<GpuRig>();
  }

  std::unique_ptr<GpuRig> rig_;
};

TEST_F(GpuExecutorOnDoubleTest, LaunchesOnceForEachWaveAndWaitsOnceForItsOwnStream) {
  Scenario scenario = EveryOp();
  for (const int waves : {1, 2, 3}) {
    Placed placed(*rig_, scenario);
    const Counters moved;
    rig_->executor().Follow(nullptr);
    placed.Run();
    EXPECT_EQ(moved["launches"], waves);
    EXPECT_EQ(moved["host_waits"], 1);
    EXPECT_EQ(moved["context_waits"], 0);
    EXPECT_EQ(moved["allocated_bytes"], 0);
    EXPECT_EQ(moved["pageable_bytes"], 0);
    scenario.Add({.op = Op::kAdd, .extent = {20, 64}, .repeats_box = true});
  }
}

TEST_F(GpuExecutorOnDoubleTest, SendsOverTheBusOnlyWhatTheOpNeeds) {
  constexpr int64_t kBox = 64 * 4096 * 2;
  constexpr int64_t kChanges = 64 * 4096 * 6 / 20;
  for (const auto& [op, up, down] : std::vector<std::tuple<Op, int64_t, int64_t>>{{Op::kFingerprint, 0, 0},
                                                                                  {Op::kRead, 0, kBox},
                                                                                  {Op::kWrite, kBox, 0},
                                                                                  {Op::kDiff, kBox, kChanges},
                                                                                  {Op::kMarked, 0, kChanges},
                                                                                  {Op::kAdd, kChanges, 0}}) {
    Placed placed(*rig_, OneTask(op));
    const Counters moved;
    placed.Run();
    EXPECT_NEAR(moved["host_to_device_bytes"], up, 4096) << static_cast<int>(op);
    EXPECT_NEAR(moved["device_to_host_bytes"], down, 4096) << static_cast<int>(op);
  }
}

TEST_F(GpuExecutorOnDoubleTest, PinsMemoryOnceAndUntilItIsForgotten) {
  Placed placed(*rig_, EveryOp());
  const Counters moved;
  placed.Run();
  SetFaults("cuMemHostRegister fail:2\n");
  placed.Run();
  EXPECT_EQ(rig_->executor().unpinned(), "");
  EXPECT_EQ(moved["registered_bytes"], placed.HostBytes());
  rig_->executor().Forget(placed.memories[kStore]);
  EXPECT_EQ(moved["registered_bytes"], placed.HostBytes() - placed.memories[kStore].bytes);
}

TEST_F(GpuExecutorOnDoubleTest, PinsTheWindowWhereAReadOnlyStoreCannotBe) {
  SetFaults("read-only-pinning none\n");
  const Scenario scenario = EveryOp();
  Placed placed(*rig_, scenario);
  const Counters moved;
  placed.Run();
  scenario.Compare(*rig_, placed.memories, placed.tasks);
  EXPECT_EQ(moved["registered_bytes"], placed.HostBytes() - placed.memories[kStore].bytes);
  EXPECT_THAT(rig_->executor().unpinned(), HasSubstr("CUDA_ERROR_NOT_SUPPORTED"));
}

TEST_F(GpuExecutorOnDoubleTest, SharesAPinWithAnotherGpusExecutorAndOutlivesIt) {
  const Scenario scenario = OneTask(Op::kAdd);
  Placed placed(*rig_, scenario);
  const Counters moved;
  // Nothing else holds this GPU's context.
  std::unique_ptr<GpuExecutor> first = CreateGpuExecutor(TestDriver(), 3);
  Bytes tensor(placed.tasks[0].elements * 2);
  DRIVER_FUNCTION(cuda_double_adopt)(tensor.data(), tensor.size(), 3);
  Task task = placed.tasks[0];
  task.box = tensor.data();
  first->Run({&task, 1}, placed.memories[kWindow]);
  DRIVER_FUNCTION(cuda_double_disown)(tensor.data());
  EXPECT_NE(tensor, Bytes(tensor.size()));

  placed.Run();
  scenario.Compare(*rig_, placed.memories, placed.tasks);
  first.reset();
  placed.Run();
  EXPECT_EQ(rig_->executor().unpinned(), "");
  EXPECT_EQ(moved["registered_bytes"], placed.memories[kWindow].bytes);
  rig_->executor().Forget(placed.memories[kWindow]);
  moved.ExpectNothingHeld();
}

TEST_F(GpuExecutorOnDoubleTest, TakesModestScratchAndGivesEverythingBack) {
  Placed placed(*rig_, EveryOp());
  const std::shared_ptr<device::DeviceMemory> window =
      rig_->device().Allocate(device::DeviceTag::kWindow, 1).value();
  const Counters moved;
  EXPECT_EQ(IdentifyGpu(TestDriver(), 2).numa_node, -1);
  moved.ExpectNothingHeld();
  std::unique_ptr<GpuExecutor> executor = CreateGpuExecutor(TestDriver(), 0);
  EXPECT_LT(moved["allocated_bytes"], 4 * kMiB);
  EXPECT_LT(moved["registered_bytes"], 20 * kMiB);
  executor->Run(placed.tasks, placed.memories[kWindow]);
  executor->Import(window->Export().value().get(), window->bytes());
  executor.reset();
  moved.ExpectNothingHeld();
}

TEST_F(GpuExecutorOnDoubleTest, NamesTheCallThatFailedAndKeepsNothing) {
  const std::shared_ptr<device::DeviceMemory> window =
      rig_->device().Allocate(device::DeviceTag::kWindow, 1).value();
  const Descriptor exported = window->Export().value();
  Placed placed(*rig_, EveryOp());
  const Counters moved;
  for (const std::string call : {"cuInit",
                                 "cuDevicePrimaryCtxRetain",
                                 "cuCtxPushCurrent",
                                 "cuModuleLoadData",
                                 "cuModuleGetFunction",
                                 "cuStreamCreate",
                                 "cuEventCreate",
                                 "cuMemAlloc",
                                 "cuMemHostAlloc",
                                 "cuMemHostGetDevicePointer",
                                 "cuMemImportFromShareableHandle",
                                 "cuMemAddressReserve",
                                 "cuMemMap",
                                 "cuMemSetAccess",
                                 "cuEventRecord",
                                 "cuStreamWaitEvent",
                                 "cuMemcpyHtoDAsync",
                                 "cuLaunchKernel",
                                 "cuMemcpyDtoHAsync",
                                 "cuStreamSynchronize"}) {
    SetFaults(call + " fail:2\n");
    const auto use = [&] {
      const std::unique_ptr<GpuExecutor> executor = CreateGpuExecutor(TestDriver(), 0);
      executor->Import(exported.get(), window->bytes());
      executor->Follow(nullptr);
      executor->Run(placed.tasks, placed.memories[kWindow]);
    };
    EXPECT_THAT(use, ThrowsMessage<Failure>(call + " failed with CUDA_ERROR_OUT_OF_MEMORY (out of memory)."));
    moved.ExpectNothingHeld();
  }
  SetFaults("");
  EveryOp().Check(*rig_);
}

TEST_F(GpuExecutorOnDoubleTest, FingerprintsWhatHasLandedAndNotWhatWasSent) {
  for (const Op op : {Op::kWrite, Op::kAdd, Op::kSet}) {
    const Scenario scenario = OneTask(op);
    SetFaults("");
    const uint64_t right = scenario.Check(*rig_)[0].fingerprint;
    Placed placed(*rig_, scenario);
    const Bytes before = rig_->Fetch(placed.memories[kTensors]);
    for (const std::string fault : {"idle", "corrupt"}) {
      SetFaults("kernel " + fault + "\n");
      placed.Run();
      EXPECT_NE(placed.tasks[0].result.fingerprint, right) << fault;
      EXPECT_EQ(rig_->Fetch(placed.memories[kTensors]) == before, fault == "idle");
    }
  }
}

// A kernel's fault sticks to its device, so each of these has a process of its own.
TEST_F(GpuExecutorOnDoubleTest, ReportsAKernelsFault) {
  const auto run = [&](const std::function<void(Placed&)>& spoil) {
    Placed placed(*rig_, OneTask(Op::kRead));
    spoil(placed);
    try {
      placed.Run();
    } catch (const Failure& failure) {
      ExitSaying(failure.what());
    }
  };
  const std::string failed = "cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS";
  Bytes tensor(64 * 4096 * 2);
  const auto adopt = [&](int64_t bytes, int ordinal) {
    return [&tensor, bytes, ordinal](Placed& placed) {
      DRIVER_FUNCTION(cuda_double_adopt)(tensor.data(), tensor.size(), 0);
      DRIVER_FUNCTION(cuda_double_adopt)(tensor.data(), bytes, ordinal);
      placed.tasks[0].box = tensor.data();
    };
  };
  EXPECT_EXIT(run(adopt(std::ssize(tensor) - 1, 0)), ExitedWithCode(0),
              "violation: RunTiles: the access passes the end.*" + failed);
  EXPECT_EXIT(run(adopt(std::ssize(tensor), 1)), ExitedWithCode(0),
              "violation: RunTiles: the tensor is another device's.*" + failed);
  const auto read_into_store = [](Placed& placed) {
    placed.tasks[0].memory = &placed.memories[kStore];
    placed.tasks[0].data = placed.memories[kStore].data;
    placed.tasks[0].data_strides[0] = 0;
    placed.tasks[0].extent[1] = 1;
    placed.tasks[0].elements = 64;
  };
  EXPECT_EXIT(run(read_into_store), ExitedWithCode(0), "violation: RunTiles: .* read-only.*" + failed);
  EXPECT_EXIT(run([](Placed&) { SetFaults("kernel fail\n"); }), ExitedWithCode(0), failed);
}

}  // namespace
}  // namespace weightsync::executor
