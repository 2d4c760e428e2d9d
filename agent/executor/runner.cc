#include "agent/executor/runner.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "agent/kernels/elements.h"

namespace weightsync::executor {

// Fills the buffer before the caller copies into it, so that a copy which does nothing fails verification.
// Zeros would not do, as many tensors are all zeros.
constexpr int kPoison = 0xa5;

static_assert(WS_OUTBOUND_BYTES >= list::kMaxStepBytes);
static_assert(WS_INBOUND_BYTES >= list::ChangesBytes(list::kMaxStepBytes, 1));

void HostBounce::Begin(Task& task, Executor& window, const Memory& list) {
  if (buffer_ == nullptr) {
    buffer_ = std::make_unique<Buffer>();
    memory_ = {.data = buffer_->bytes, .bytes = sizeof(Buffer), .writable = true};
  }
  window_copy_ = task;
  window_copy_.op = task.op == list::Op::kRead ? list::Op::kWrite : list::Op::kRead;
  window_copy_.box = task.data;
  std::copy_n(task.data_strides, task.axes, window_copy_.box_strides);
  window_copy_.encoding = nullptr;
  window_copy_.arrangement = nullptr;
  window_copy_.box_type = task.type;
  window_copy_.box_width = task.width;
  window_copy_.keyed = false;
  window_copy_.screen_width = window_copy_.wave = 0;
  for (Task* const each : {&task, &window_copy_}) {
    each->memory = &memory_;
    each->data = memory_.data;
    DenseStrides(task, each->data_strides);
  }
  if (window_copy_.op == list::Op::kRead) window.Run({&window_copy_, 1}, list);
}

void HostBounce::End(Executor& window, const Memory& list) {
  if (window_copy_.op == list::Op::kWrite) window.Run({&window_copy_, 1}, list);
}

Runner::Runner(bool writable, std::string_view simd, std::byte* inbound, std::byte* outbound)
    : cpu_(CreateCpuExecutor(simd)), inbound_(inbound), outbound_(outbound), scope_{writable} {}

Runner::~Runner() {
  while (!scope_.memories.empty()) Unmap(scope_.memories.begin()->first);
}

void Runner::Map(uint32_t memory, int descriptor, int64_t offset, int64_t bytes, bool writable) {
  Unmap(memory);
  // Touching a page past the file's end would kill the process.
  const int64_t size = lseek(descriptor, 0, SEEK_END);
  if (offset < 0 || bytes <= 0 || offset > size || bytes > size - offset)
    throw Failure("the agent shared a range that lies outside its file.");
  void* const data =
      mmap(nullptr, bytes, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, descriptor, offset);
  if (data == MAP_FAILED)
    throw Failure("the rank cannot map the agent's memory: " + std::generic_category().message(errno) + ".");
  // Advice only. A data loader's workers and a core dump have no use for it.
  madvise(data, bytes, MADV_DONTFORK);
  madvise(data, bytes, MADV_DONTDUMP);
  scope_.memories[memory] = {static_cast<std::byte*>(data), bytes, writable};
}

void Runner::Import(int device, int descriptor, int64_t bytes) {
  Unmap(list::kDeviceWindow);
  const Memory memory = Gpu(device).Import(descriptor, bytes);
  scope_.memories[list::kDeviceWindow] = memory;
  importer_ = device;
}

void Runner::Unmap(uint32_t memory) {
  const auto found = scope_.memories.find(memory);
  if (found == scope_.memories.end()) return;
  awaits_copy_ = false;
  for (const auto& [device, gpu] : gpus_) {
    if (found->second.on_device && device != importer_) continue;
    try {
      gpu->Forget(found->second);
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): a context that has failed holds nothing.
    }
  }
  if (!found->second.on_device) munmap(found->second.data, found->second.bytes);
  scope_.memories.erase(found);
}

void Runner::AddExecutor(int device, const DriverLookup& driver) {
  if (device == WS_CPU) {
    cpu_has_tensors_ = true;
  } else if (!gpus_.contains(device)) {
    std::unique_ptr<GpuExecutor> gpu = CreateGpuExecutor(driver, device);
    gpus_[device] = std::move(gpu);
  }
}

void Runner::DropExecutor(int device) {
  if (device == WS_CPU) cpu_has_tensors_ = false;
  if (device >= 0 && device == importer_) Unmap(list::kDeviceWindow);
  gpus_.erase(device);
}

GpuExecutor& Runner::Gpu(int device) const {
  const auto found = gpus_.find(device);
  if (found == gpus_.end()) throw Failure("GPU " + std::to_string(device) + " has no executor.");
  return *found->second;
}

Executor* Runner::ExecutorOf(int device) const {
  if (device == WS_CPU) return cpu_has_tensors_ ? cpu_.get() : nullptr;
  const auto found = gpus_.find(device);
  return found == gpus_.end() ? nullptr : found->second.get();
}

void Runner::Bind(std::span<const ws_shard> shards, const ws_marks* marks) {
  awaits_copy_ = false;
  scope_.shards = shards;
  scope_.marks = marks;
}

bool Runner::Run(uint32_t memory, int64_t offset, int64_t bytes, ws_copy& copy) {
  awaits_copy_ = false;
  ParseList(scope_, memory, offset, bytes, list_);
  next_ = 0;
  return Advance(copy);
}

bool Runner::Resume(ws_copy& copy) {
  if (!std::exchange(awaits_copy_, false)) throw Failure("no list is waiting for a copy.");
  FinishCopy(list_.tasks[next_++]);
  if (bouncing_) bounce_.End(Gpu(importer_), *list_.memory);
  return Advance(copy);
}

bool Runner::Measure(std::span<const ws_blocks> boxes, uint8_t* left) {
  std::map<Executor*, std::vector<Blocks>> pending;
  for (size_t i = 0; i < boxes.size(); ++i) {
    const Blocks blocks = ParseBlocks(scope_, boxes[i]);
    Executor* const executor = ExecutorOf(scope_.shards[boxes[i].shard].device);
    left[i] = executor == nullptr ? 1 : 0;
    if (executor == nullptr) continue;
    std::vector<Blocks>& its = pending[executor];
    its.push_back(blocks);
    if (std::ssize(its) == list::kMaxSteps) executor->Measure(std::exchange(its, {}));
  }
  for (const auto& [executor, its] : pending) executor->Measure(its);
  return std::count(left, left + boxes.size(), 1) == 0;
}

bool Runner::NeedsBounce(size_t task) const {
  const Memory* const memory = list_.tasks[task].memory;
  return memory != nullptr && memory->on_device && list_.locations[task].device != importer_;
}

bool Runner::Advance(ws_copy& copy) {
  std::vector<Task>& tasks = list_.tasks;
  while (next_ < tasks.size()) {
    const int device = list_.locations[next_].device;
    Executor* const executor = ExecutorOf(device);
    bouncing_ = NeedsBounce(next_);
    if (bouncing_) bounce_.Begin(tasks[next_], Gpu(importer_), *list_.memory);
    if (executor == nullptr) {
      RequestCopy(tasks[next_], list_.locations[next_], copy);
      awaits_copy_ = true;
      return false;
    }
    const size_t first = next_++;
    while (!bouncing_ && next_ < tasks.size() && list_.locations[next_].device == device &&
           !NeedsBounce(next_))
      ++next_;
    executor->Run(std::span(tasks).subspan(first, next_ - first), *list_.memory);
    if (bouncing_) bounce_.End(Gpu(importer_), *list_.memory);
  }
  for (size_t i = 0; i < tasks.size(); ++i) {
    tasks[i].result.done = 1;
    kernels::StoreElement(tasks[i].result, list_.results, static_cast<int64_t>(i));
  }
  return true;
}

void Runner::RequestCopy(const Task& task, const Location& location, ws_copy& copy) const {
  copy = {location.shard,
          static_cast<uint8_t>(task.op),
          static_cast<uint8_t>(task.axes),
          static_cast<uint8_t>(task.type),
          !Writes(task.op) || task.keyed || task.screen_width != 0,
          task.count};
  std::copy_n(location.offset, task.axes, copy.offset);
  std::copy_n(task.extent, task.axes, copy.extent);
  if (task.op == list::Op::kWrite) {
    int64_t dense[list::kMaxAxes];
    DenseStrides(task, dense);
    CopyBox(task, task.width, inbound_, dense, task.data, task.data_strides);
  } else if (Patches(task.op)) {
    std::memcpy(inbound_, task.positions, list::ChangesBytes(task.count, task.width));
  }
  if (copy.read != 0) std::memset(outbound_, kPoison, task.elements * task.width);
}

void Runner::FinishCopy(Task& task) const {
  Task copied = task;
  if (Writes(task.op)) copied.op = list::Op::kFingerprint;
  copied.box = outbound_;
  copied.encoding = nullptr;
  copied.arrangement = nullptr;
  copied.box_type = task.type;
  copied.box_width = task.width;
  DenseStrides(task, copied.box_strides);
  copied.marks = inbound_;
  copied.first_mark = 0;
  cpu_->Run({&copied, 1}, *list_.memory);
  task.result = copied.result;
}

}  // namespace weightsync::executor
