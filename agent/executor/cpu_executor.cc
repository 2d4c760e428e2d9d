// Highway compiles this file once for each SIMD target, in a namespace of the target's own.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "agent/executor/cpu_executor.cc"
#include "hwy/foreach_target.h"

// These come after foreach_target.h, so that each target includes them anew.
#include <strings.h>

#include <string>

#include "agent/executor/arranged_box.h"
#include "agent/executor/executor.h"
#include "agent/executor/measure-inl.h"
#include "agent/executor/pass-inl.h"
#include "agent/kernels/targets.h"
#include "hwy/highway.h"

// This class is compiled for the baseline CPU. Only the passes that it calls use the target's instructions.
namespace weightsync::kernels::HWY_NAMESPACE {
namespace {

using executor::Task;

class TargetExecutor final : public executor::Executor {
 public:
  void Run(std::span<Task> tasks, const executor::Memory& /*list*/) override {
    for (Task& task : tasks) {
      if (task.arrangement != nullptr) {
        arranged_.Locate(task);
        if (Writes(task.op)) arranged_.Write();
        RunOnCopy(task, [&](std::byte* dense) { arranged_.Gather(dense); });
      } else if (task.encoding == nullptr && task.box_strides[task.axes - 1] != 1) {
        RunWithGaps(task);
      } else {
        RunPass(task, task.box_strides, workspace_);
      }
    }
  }

  void Measure(std::span<const executor::Blocks> boxes) override {
    for (const executor::Blocks& blocks : boxes) MeasureBlocks(blocks, gathered_);
  }

 private:
  // For a box whose rows have gaps, as a transposed one's do.
  void RunWithGaps(Task& task) {
    if (task.op == list::Op::kWrite)
      CopyBox(task, task.width, task.box, task.box_strides, task.data, task.data_strides);
    if (Patches(task.op)) PatchBox(task);
    int64_t strides[list::kMaxAxes];
    DenseStrides(task, strides);
    RunOnCopy(task, [&](std::byte* dense) {
      CopyBox(task, task.box_width, dense, strides, task.box, task.box_strides);
    });
  }

  // Does the part of the task that only reads, on the dense copy of its box that `fill` makes.
  template <typename Fill>
  void RunOnCopy(Task& task, Fill fill) {
    Task dense = task;
    if (Writes(task.op)) dense.op = list::Op::kFingerprint;
    if (dense.op == list::Op::kFingerprint && !task.keyed && task.screen_width == 0) return;
    dense.box = GrowTo(gathered_, task.elements * task.box_width);
    DenseStrides(task, dense.box_strides);
    fill(dense.box);
    RunPass(dense, task.box_strides, workspace_);
    task.result = dense.result;
  }

  executor::ArrangedBox arranged_;
  Workspace workspace_;
  std::vector<std::byte> gathered_;
};

std::unique_ptr<executor::Executor> Create() { return std::make_unique<TargetExecutor>(); }

}  // namespace
}  // namespace weightsync::kernels::HWY_NAMESPACE

#if HWY_ONCE
namespace weightsync::kernels {
namespace {

auto Factories() { return WEIGHTSYNC_SUPPORTED_TARGETS(Create); }

}  // namespace
}  // namespace weightsync::kernels

namespace weightsync::executor {

std::vector<const char*> CpuTargets() {
  std::vector<const char*> names;
  for (const auto& factory : kernels::Factories()) names.push_back(factory.name);
  return names;
}

std::unique_ptr<Executor> CreateCpuExecutor(std::string_view target) {
  std::string known;
  for (const auto& [name, create] : kernels::Factories()) {
    if (target.empty() || strcasecmp(std::string(target).c_str(), name) == 0) return create();
    known += (known.empty() ? "" : ", ") + std::string(name);
  }
  throw Failure("WEIGHTSYNC_SIMD is " + std::string(target) + ", and this CPU runs " + known + ".");
}

}  // namespace weightsync::executor
#endif
