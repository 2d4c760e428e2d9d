#pragma once

#include <vector>

#include "agent/executor/cuda/table.h"
#include "agent/executor/executor.h"

namespace weightsync::executor {

// How much the kernel's table holds.
struct TableSize {
  constexpr int64_t bytes() const {
    constexpr int64_t kStepBytes =
        sizeof(kernel::Outcome) + sizeof(kernel::Job) + list::kMaxAxes * sizeof(kernel::Axis);
    return steps * kStepBytes + tiles * int64_t{sizeof(kernel::Tile)};
  }

  int64_t steps;
  int64_t tiles;  // A task of kMaxStepBytes has at most 2048.
};

// The tasks that share one wait for the device. It lays them out as the kernel's table, and reads their
// results from it. It makes no call to the driver.
class Batch {
 public:
  // A list has more tiles only if it is far larger than an agent makes it, or has millions of tiny rows.
  static constexpr TableSize kRankTable = {.steps = list::kMaxSteps, .tiles = 1 << 16};
  // The bounce buffer is pinned, and stands in for memory that could not be.
  static constexpr int64_t kBounceBytes = 16 << 20;

  // Where the device reaches a task's buffers. Those at 0 go through the bounce buffer.
  struct Addresses {
    uint64_t data = 0;
    uint64_t positions = 0;
    uint64_t values = 0;
  };

  struct Launch {
    kernel::Arguments arguments;
    uint32_t blocks;
  };

  // Copy `bytes` of the table to the device, launch in order, and copy any `returned_bytes` back.
  struct Plan {
    int64_t bytes;
    int64_t returned_bytes;
    std::vector<Launch> launches;
  };

  // `table` and `bounce` are pinned, and outlive the batch. `bounce` may be null if no task needs it.
  Batch(TableSize size, std::byte* table, uint64_t device_table, std::byte* bounce, uint64_t device_bounce)
      : size_(size),
        table_(table),
        device_table_(device_table),
        bounce_(bounce),
        device_bounce_(device_bounce) {}

  void Clear();
  // False if it has no room left for the task. When it is empty, it has room for any step of a list.
  bool Add(Task& task, const Addresses& addresses);
  Plan WriteTable();
  // After the plan has been carried out.
  void ReadResults();

  // In place of tasks, lays out as many of `boxes` as the table has room for, and removes them from the span.
  Plan WriteMeasures(std::span<const Blocks>& boxes);

 private:
  struct Entry {
    Task* task;
    // In the bounce buffer, or null.
    std::byte* data = nullptr;
    std::byte* positions = nullptr;
    std::byte* values = nullptr;
    kernel::Span tiles = {};
  };

  std::byte* TakeBounce(int64_t bytes, uint64_t& address);
  // Where the tiles are in the table. The outcomes come before them.
  int64_t TilesAt() const { return std::ssize(entries_) * int64_t{sizeof(kernel::Outcome)}; }
  void PutInOrder(std::span<const kernel::Tile> tiles, int64_t count, int width, const std::byte* bounced,
                  std::byte* list);

  const TableSize size_;
  std::byte* const table_;
  const uint64_t device_table_;
  std::byte* const bounce_;
  const uint64_t device_bounce_;

  std::vector<Entry> entries_;
  std::vector<kernel::Job> jobs_;  // One for each entry.
  std::vector<kernel::Axis> axes_;
  int64_t tiles_ = 0;
  int64_t bounced_bytes_ = 0;
  std::vector<std::byte> unordered_;
};

}  // namespace weightsync::executor
