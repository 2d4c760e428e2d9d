#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "agent/executor/list.h"
#include "agent/executor/sources.h"

namespace weightsync::executor {

// Whatever goes wrong in the library. The message is a sentence, and the C interface returns it.
using Failure = std::runtime_error;

// What the agent has shared with the rank.
struct Memory {
  std::byte* data = nullptr;
  int64_t bytes = 0;
  bool writable = false;
  bool on_device = false;  // It is the device window, and only that GPU's executor can reach it.
};

// A step that has been checked against the rank's shards and memory: all that it names lies inside them.
struct Task {
  list::Op op;
  int axes;
  int64_t extent[list::kMaxAxes];
  int64_t elements;  // At least one.

  // The box's first element in the framework's memory. Strides are in elements. In a shard that is only
  // read they may be zero. Nothing need be aligned.
  std::byte* box;
  int64_t box_strides[list::kMaxAxes];
  list::Type box_type;
  int box_width;
  // At most one is set, and it outlives the task. The strides are then the dense ones of the shard, and index
  // only its marks. An encoded task does not write, and has no `box`. An arranged one's is the start of the
  // shard.
  const Encoding* encoding;
  const Arrangement* arrangement;

  // As in list::Step. The elements are cast if `type` is not `box_type`.
  list::Type type;
  int width;
  bool keyed;
  uint64_t salt;
  int64_t origin[list::kMaxAxes];
  int screen_width;
  uint32_t special_mask;
  uint32_t special;

  // If the op has data.
  const Memory* memory;
  std::byte* data;
  int64_t data_strides[list::kMaxAxes];

  // For an op that lists or patches. They are in the list's own memory, on the host. A patch's positions
  // rise, and lie inside the box. An op that lists writes each element's new bits.
  uint32_t* positions;
  std::byte* values;
  int64_t count;

  // For kMarked: a bit for each element, the lowest of each byte first, on the same device as the box and
  // under its strides. `first_mark` is the bit of the box's first element. Null if no element is marked.
  const std::byte* marks;
  int64_t first_mark;

  // How many of the tasks just before this one have the same box. It must run after them. Otherwise a
  // list's tasks may run in any order, or at once.
  int wave;

  list::Result result;  // It starts as {0, 0, kAllFinite, 0}. An executor sets the first three.
};

// Carries tasks out on the tensors of one device. Used from one thread at a time.
class Executor {
 public:
  virtual ~Executor() = default;

  // All is done when it returns. `list` is the memory that holds the tasks' changes. Throws Failure.
  virtual void Run(std::span<Task> tasks, const Memory& list) = 0;

  // Writes the largest size in each block to its entry in the table, after rounding. That of a block with a
  // NaN is the canonical NaN. No two blocks share an entry. All is done when it returns. Throws Failure.
  virtual void Measure(std::span<const Blocks> boxes) = 0;

  // The memory is about to be unmapped.
  virtual void Forget(const Memory& /*memory*/) {}
};

// The SIMD targets that were compiled and that this CPU runs, fastest first.
std::vector<const char*> CpuTargets();

// With no `target`, the fastest. Throws Failure for one that is not among those.
std::unique_ptr<Executor> CreateCpuExecutor(std::string_view target = {});

// Row-major strides for the task's extent.
void DenseStrides(const Task& task, int64_t* strides);

// CopyBox and PatchBox take any strides, and go element by element. Both sides have the task's extent, and
// elements of `width` bytes.
void CopyBox(const Task& task, int width, std::byte* to, const int64_t* to_strides, const std::byte* from,
             const int64_t* from_strides);

// Applies the changes of a kAdd or a kSet.
void PatchBox(const Task& task);

}  // namespace weightsync::executor
