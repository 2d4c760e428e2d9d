#include <algorithm>

#include "agent/executor/cuda/batch.h"
#include "agent/gpu/gpu.h"
#include "agent/kernels/runs.h"
#include "common/clock.h"
#include "common/status.h"

namespace weightsync::gpu {
namespace {

using executor::Task;
using kernels::Keyed, kernels::Move, kernels::RunCursor;

constexpr executor::TableSize kTable = {.steps = 256, .tiles = 4096};
// Enough to keep the bus busy while each in turn waits for its results.
constexpr int kMostLaunchers = 4;
constexpr int64_t kLimitPerLauncher = 32 << 20;
// The driver refuses a larger pitch in a copy of rows.
constexpr int64_t kLargestPitch = INT32_MAX;

// Cuts a view into boxes that the kernel takes as one task each.
std::vector<Box> TaskBoxes(const ConstView& view) {
  return Cut(Box::Whole(view.extent), list::kMaxStepBytes / view.width);
}

Task TaskOn(list::Op op, const ConstView& view) {
  Task task{.op = op,
            .axes = static_cast<int>(view.extent.size()),
            .elements = view.elements(),
            .box = const_cast<std::byte*>(view.data),
            .box_width = view.width,
            .width = view.width};
  std::ranges::copy(view.extent, task.extent);
  std::ranges::copy(view.strides, task.box_strides);
  return task;
}

void AddFingerprintTasks(const Keyed& keyed, std::vector<Task>& tasks) {
  for (const Box& box : TaskBoxes(keyed.view)) {
    Task& task = tasks.emplace_back(TaskOn(list::Op::kFingerprint, keyed.view.Sub(box)));
    task.keyed = true;
    task.salt = keyed.salt;
    std::ranges::transform(keyed.origin, box.offset, task.origin, std::plus());
  }
}

// The kernel is fastest on long rows, so each of the `runs` becomes one row.
void AddCopyTasks(const Move& move, const RunCursor& runs, std::vector<Task>& tasks) {
  const int width = move.to.width;
  ConstView to{move.to.data, width, {runs.length()}, {1}};
  ConstView from{move.from.data, width, {}, {1}};
  for (const RunCursor::Axis& axis : runs.axes()) {
    to.extent.insert(to.extent.begin(), axis.extent);
    to.strides.insert(to.strides.begin(), axis.first_stride / width);
    from.strides.insert(from.strides.begin(), axis.second_stride / width);
  }
  from.extent = to.extent;
  for (const Box& box : TaskBoxes(to)) {
    Task& task = tasks.emplace_back(TaskOn(list::Op::kWrite, to.Sub(box)));
    task.data = const_cast<std::byte*>(from.Sub(box).data);
    std::ranges::copy(from.strides, task.data_strides);
  }
}

void QueueDriverCopies(device::Stream& stream, device::Place to, device::Place from, int64_t run_bytes,
                       std::span<const RunCursor::Axis> axes) {
  if (axes.empty()) return stream.Copy(to, from, run_bytes);
  const RunCursor::Axis& axis = axes.back();
  if (axes.size() == 1 && (to.device == nullptr || from.device == nullptr) &&
      std::max(axis.first_stride, axis.second_stride) <= kLargestPitch) {
    return stream.CopyRows(to, axis.first_stride, from, axis.second_stride, run_bytes, axis.extent);
  }
  for (int64_t i = 0; i < axis.extent; ++i) {
    QueueDriverCopies(stream, {to.data + i * axis.first_stride, to.device},
                      {from.data + i * axis.second_stride, from.device}, run_bytes,
                      axes.first(axes.size() - 1));
  }
}

// What one thread needs to run the kernel: a stream, and the kernel's table on the host and on the device.
struct Launcher {
  static absl::StatusOr<std::unique_ptr<Launcher>> Create(Device& device) {
    auto launcher = std::make_unique<Launcher>();
    ASSIGN_OR_RETURN(launcher->device_table, device.Allocate(device::DeviceTag::kScratch, kTable.bytes()));
    ASSIGN_OR_RETURN(launcher->stream, device.NewStream());
    launcher->pin = device.Pin(launcher->host_table->bytes, sizeof(HostTable)).value_or(nullptr);
    return launcher;
  }

  // Waits for the tasks, and for whatever else is on the stream. A failure becomes the device's status.
  void Run(std::span<Task> tasks) {
    const device::Place on_host{host_table->bytes};
    const device::Place on_device{device_table->data(), &device_table->device()};
    if (tasks.empty()) stream->Finish().IgnoreError();
    while (!tasks.empty()) {
      executor::Batch batch(kTable, host_table->bytes, reinterpret_cast<uint64_t>(on_device.data), nullptr,
                            0);
      while (!tasks.empty() && batch.Add(tasks[0], {.data = reinterpret_cast<uint64_t>(tasks[0].data)}))
        tasks = tasks.subspan(1);
      const executor::Batch::Plan plan = batch.WriteTable();
      stream->Copy(on_device, on_host, plan.bytes);
      for (const auto& [arguments, blocks] : plan.launches)
        stream->Launch(blocks, executor::kernel::kThreads, &arguments);
      stream->Copy(on_host, on_device, plan.returned_bytes);
      if (!stream->Finish().ok()) return;
      batch.ReadResults();
    }
  }

  // Pinned, so that queuing a copy of it does not wait for the stream. It has its pages to itself.
  struct alignas(64 << 10) HostTable {
    std::byte bytes[kTable.bytes()];
  };

  const std::unique_ptr<HostTable> host_table = std::make_unique<HostTable>();
  std::shared_ptr<const void> pin;
  std::shared_ptr<device::DeviceMemory> device_table;
  std::unique_ptr<device::Stream> stream;
};

class DeviceKernels final : public kernels::Kernels {
 public:
  DeviceKernels(Device& device, std::unique_ptr<Launcher> first) : device_(device) {
    idle_.push_back(std::move(first));
  }

  std::string name() const override { return "CUDA"; }
  absl::Status status() const override { return device_.status(); }

  uint64_t Fingerprint(const ConstView& view, const Dims& origin, uint64_t salt) const override {
    const Keyed keyed[] = {{view, origin, salt}};
    return FingerprintAll(keyed).front();
  }

  std::vector<uint64_t> FingerprintAll(std::span<const Keyed> all) const override {
    std::vector<uint64_t> fingerprints(all.size());
    std::vector<Task> tasks;
    std::vector<size_t> view_of_task;
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i].view.device == nullptr) {
        fingerprints[i] = cpu_.Fingerprint(all[i].view, all[i].origin, all[i].salt);
      } else {
        AddFingerprintTasks(all[i], tasks);
        view_of_task.resize(tasks.size(), i);
      }
    }
    if (!tasks.empty()) TakeLauncher()->Run(tasks);
    for (size_t i = 0; i < tasks.size(); ++i) fingerprints[view_of_task[i]] += tasks[i].result.fingerprint;
    return fingerprints;
  }

  void Copy(const View& to, const ConstView& from) const override {
    const Move move[] = {{to, from}};
    CopyAll(move);
  }

  // The kernel makes strided copies within the device, and the driver makes the rest.
  void CopyAll(std::span<const Move> all) const override {
    std::shared_ptr<Launcher> launcher;
    std::vector<Task> tasks;
    for (const Move& move : all) {
      const auto& [to, from] = move;
      if (to.device == nullptr && from.device == nullptr) {
        cpu_.Copy(to, from);
        continue;
      }
      if (launcher == nullptr) launcher = TakeLauncher();
      const RunCursor runs(to.AsConst(), from);
      if (to.device == from.device && !runs.axes().empty()) {
        AddCopyTasks(move, runs, tasks);
      } else {
        QueueDriverCopies(*launcher->stream, {to.data, to.device}, {from.data, from.device},
                          runs.length() * to.width, runs.axes());
      }
    }
    if (launcher != nullptr) launcher->Run(tasks);
  }

 private:
  // Makes more launchers as threads need them, while they stay a small part of the device's limit, and
  // otherwise waits for one. It is given back when the result is dropped.
  std::shared_ptr<Launcher> TakeLauncher() const {
    absl::MutexLock lock(&mutex_);
    if (idle_.empty() && attempts_ < std::min<int64_t>(kMostLaunchers, device_.limit() / kLimitPerLauncher)) {
      ++attempts_;
      // The driver may wait for an NCCL kernel, and the other launchers must go on meanwhile.
      mutex_.Unlock();
      absl::StatusOr<std::unique_ptr<Launcher>> made = Launcher::Create(device_);
      mutex_.Lock();
      if (made.ok()) idle_.push_back(*std::move(made));
    }
    Await(mutex_, [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !idle_.empty(); });
    Launcher* const launcher = idle_.back().release();
    idle_.pop_back();
    return {launcher, [this](Launcher* used) {
              absl::MutexLock release(&mutex_);
              idle_.emplace_back(used);
            }};
  }

  const kernels::Kernels& cpu_ = kernels::CpuKernels();
  Device& device_;
  mutable absl::Mutex mutex_;
  mutable std::vector<std::unique_ptr<Launcher>> idle_ ABSL_GUARDED_BY(mutex_);
  mutable int attempts_ ABSL_GUARDED_BY(mutex_) = 1;
};

}  // namespace

absl::StatusOr<std::unique_ptr<kernels::Kernels>> CreateDeviceKernels(Device& device) {
  RETURN_IF_ERROR(device.Load(executor::kernel::Fatbin(), executor::kernel::kName));
  ASSIGN_OR_RETURN(std::unique_ptr<Launcher> launcher, Launcher::Create(device));
  return std::make_unique<DeviceKernels>(device, std::move(launcher));
}

}  // namespace weightsync::gpu
