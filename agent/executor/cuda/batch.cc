#include "agent/executor/cuda/batch.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "agent/kernels/keys.h"

namespace weightsync::executor {
namespace {

using kernel::Tile;

int64_t PartsOf(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

struct Tiling {
  explicit Tiling(const Task& task) : columns(task.extent[task.axes - 1]), rows(task.elements / columns) {
    const int64_t vector_elements = kernel::kVectorBytes / task.width;
    tile_columns = std::min(columns, kernel::kTileVectors * vector_elements);
    tile_rows =
        std::clamp<int64_t>(kernel::kTileVectors / PartsOf(columns, vector_elements), 1, kernel::kTileRows);
  }

  int64_t tiles() const { return PartsOf(rows, tile_rows) * PartsOf(columns, tile_columns); }

  int64_t columns;
  int64_t rows;
  int64_t tile_columns;
  int64_t tile_rows;
};

kernel::Span SpanOf(int64_t first, int64_t count) {
  return {static_cast<uint32_t>(first), static_cast<uint32_t>(count)};
}

// Returns the end of the tiles.
Tile* WriteTiles(const Task& task, uint32_t job, Tile* tile) {
  const Tiling tiling(task);
  int64_t change = 0;
  for (int64_t row = 0; row < tiling.rows; row += tiling.tile_rows) {
    const int64_t rows = std::min(tiling.tile_rows, tiling.rows - row);
    for (int64_t column = 0; column < tiling.columns; column += tiling.tile_columns) {
      const int64_t columns = std::min(tiling.tile_columns, tiling.columns - column);
      const int64_t first = change;
      if (list::Patches(task.op)) {
        const int64_t end = (row + rows - 1) * tiling.columns + column + columns;
        change = std::lower_bound(task.positions + first, task.positions + task.count, end) - task.positions;
      }
      *tile++ = {job, SpanOf(row, rows), SpanOf(column, columns), SpanOf(first, change - first)};
    }
  }
  return tile;
}

// Between the task's data and a dense copy of it.
void CopyRows(const Task& task, std::byte* dense, bool to_dense) {
  const int64_t row_bytes = task.extent[task.axes - 1] * task.width;
  for (int64_t row = 0; row * row_bytes < task.elements * task.width; ++row, dense += row_bytes) {
    std::byte* strided = task.data;
    for (int64_t axis = task.axes - 2, rest = row; axis >= 0; rest /= task.extent[axis--])
      strided += rest % task.extent[axis] * task.data_strides[axis] * task.width;
    std::memcpy(to_dense ? dense : strided, to_dense ? strided : dense, row_bytes);
  }
}

// How many changes the task has, or can come to have.
int64_t ChangesOf(const Task& task) {
  return list::Lists(task.op) || list::Patches(task.op) ? std::min(task.count, task.elements) : 0;
}

// What follows the job's axes in the table.
std::span<const std::byte> SourceOf(const Task& task) {
  if (task.encoding != nullptr) return std::as_bytes(std::span(task.encoding, 1));
  return std::as_bytes(std::span(task.arrangement, task.arrangement != nullptr ? 1 : 0));
}

// The box's table, as a box whose blocks have one element.
Blocks EntriesOf(Blocks blocks) {
  for (Blocks::Axis& axis : std::span(blocks.axis, blocks.axes))
    axis = {0, axis.table_stride, axis.BlockOf(axis.extent - 1) + 1, 1, 0};
  return blocks;
}

int64_t TilesOf(const kernel::BlocksJob& job) {
  return PartsOf(job.blocks.rows(), job.tile_rows()) * job.tiles_across();
}

kernel::Job JobOf(const Task& task, const Batch::Addresses& addresses, size_t first_axis) {
  const int last = task.axes - 1;
  const bool marked = task.op == list::Op::kMarked;
  return {.box = reinterpret_cast<uint64_t>(task.box),
          .box_stride = task.box_strides[last],
          .data = addresses.data,
          .positions = addresses.positions,
          .values = addresses.values,
          .marks = marked ? reinterpret_cast<uint64_t>(task.marks) : 0,
          .first_mark = marked ? task.first_mark : 0,
          .column_seeds = {kernels::AxisSeed(task.salt, last, 0), kernels::AxisSeed(task.salt, last, 1)},
          .column_origin = static_cast<uint32_t>(task.origin[last]),
          .columns = static_cast<uint32_t>(task.extent[last]),
          .room = static_cast<uint32_t>(ChangesOf(task)),
          .special_mask = task.special_mask,
          .special = task.special,
          .first_axis = static_cast<uint32_t>(first_axis),
          .axes = static_cast<uint8_t>(last),
          .op = task.op,
          .box_type = task.box_type,
          .type = task.type,
          .box_width = static_cast<uint8_t>(task.box_width),
          .width = static_cast<uint8_t>(task.width),
          .screen_width = static_cast<uint8_t>(task.screen_width),
          .keyed = task.keyed,
          .source = task.encoding != nullptr      ? kernel::Source::kEncoded
                    : task.arrangement != nullptr ? kernel::Source::kArranged
                                                  : kernel::Source::kStrided};
}

}  // namespace

void Batch::Clear() {
  entries_.clear();
  jobs_.clear();
  axes_.clear();
  tiles_ = 0;
  bounced_bytes_ = 0;
}

std::byte* Batch::TakeBounce(int64_t bytes, uint64_t& address) {
  std::byte* const taken = bounce_ + bounced_bytes_;
  address = device_bounce_ + bounced_bytes_;
  bounced_bytes_ += list::Aligned(bytes);
  return taken;
}

bool Batch::Add(Task& task, const Addresses& addresses) {
  const int64_t tiles = Tiling(task).tiles();
  const int64_t data_bytes = list::HasData(task.op) && addresses.data == 0 ? task.elements * task.width : 0;
  const int64_t changes = addresses.positions == 0 ? ChangesOf(task) : 0;
  const std::span<const std::byte> source = SourceOf(task);
  const int64_t axes = std::ssize(axes_) + task.axes - 1 + PartsOf(std::ssize(source), sizeof(kernel::Axis));
  if (std::ssize(entries_) == size_.steps || axes > size_.steps * list::kMaxAxes ||
      tiles_ + tiles > size_.tiles ||
      bounced_bytes_ + list::Aligned(data_bytes) + list::ChangesBytes(changes, task.width) > kBounceBytes) {
    return false;
  }
  tiles_ += tiles;

  Entry& entry = entries_.emplace_back(Entry{&task});
  Addresses reached = addresses;
  if (data_bytes > 0) {
    entry.data = TakeBounce(data_bytes, reached.data);
    if (task.op != list::Op::kRead) CopyRows(task, entry.data, /*to_dense=*/true);
  }
  if (changes > 0) {
    entry.positions = TakeBounce(changes * int64_t{sizeof(uint32_t)}, reached.positions);
    entry.values = TakeBounce(changes * task.width, reached.values);
    if (list::Patches(task.op)) {
      std::memcpy(entry.positions, task.positions, changes * sizeof(uint32_t));
      std::memcpy(entry.values, task.values, changes * task.width);
    }
  }

  jobs_.push_back(JobOf(task, reached, axes_.size()));
  const bool strided = list::HasData(task.op) && entry.data == nullptr;
  int64_t dense_stride = 1;
  for (int axis = task.axes - 2; axis >= 0; --axis) {
    dense_stride *= task.extent[axis + 1];
    axes_.push_back({.box_stride = task.box_strides[axis],
                     .data_stride = strided ? task.data_strides[axis] : dense_stride,
                     .seed = kernels::AxisSeed(task.salt, axis, 0),
                     .origin = static_cast<uint32_t>(task.origin[axis]),
                     .extent = static_cast<uint32_t>(task.extent[axis])});
  }
  const size_t source_at = axes_.size();
  axes_.resize(axes);
  std::ranges::copy(source, reinterpret_cast<std::byte*>(axes_.data() + source_at));
  return true;
}

Batch::Plan Batch::WriteTable() {
  const int64_t jobs_at = TilesAt() + tiles_ * int64_t{sizeof(Tile)};
  const int64_t axes_at = jobs_at + std::ssize(jobs_) * int64_t{sizeof(kernel::Job)};
  Plan plan{.bytes = axes_at + std::ssize(axes_) * int64_t{sizeof(kernel::Axis)},
            .returned_bytes = TilesAt()};
  std::fill_n(reinterpret_cast<kernel::Outcome*>(table_), jobs_.size(),
              kernel::Outcome{0, 0, list::kAllFinite});
  std::ranges::copy(jobs_, reinterpret_cast<kernel::Job*>(table_ + jobs_at));
  std::ranges::copy(axes_, reinterpret_cast<kernel::Axis*>(table_ + axes_at));

  std::vector<uint32_t> order(entries_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](uint32_t job) { return std::pair(entries_[job].task->wave, job); });
  Tile* const tiles = reinterpret_cast<Tile*>(table_ + TilesAt());
  int64_t written = 0;
  int wave = -1;
  for (const uint32_t job : order) {
    Entry& entry = entries_[job];
    if (entry.task->wave != wave) {
      wave = entry.task->wave;
      plan.launches.push_back({{.outcomes = device_table_,
                                .tiles = device_table_ + TilesAt() + written * sizeof(Tile),
                                .jobs = device_table_ + jobs_at,
                                .axes = device_table_ + axes_at},
                               0});
    }
    entry.tiles = SpanOf(written, WriteTiles(*entry.task, job, tiles + written) - (tiles + written));
    written += entry.tiles.count;
    plan.launches.back().blocks += entry.tiles.count;
    if (list::Lists(entry.task->op)) plan.returned_bytes = jobs_at;
  }
  return plan;
}

Batch::Plan Batch::WriteMeasures(std::span<const Blocks>& boxes) {
  using kernel::BlocksJob;
  size_t count = 0;
  for (int64_t tiles = 0; count < std::min(boxes.size(), size_.bytes() / (2 * sizeof(BlocksJob))); ++count) {
    tiles += TilesOf({boxes[count]});
    if (tiles > INT32_MAX) break;
  }
  if (count == 0) throw Failure("a box is too large for the GPU's executor to measure.");
  Plan plan{};
  for (const kernel::Work work : {kernel::Work::kClear, kernel::Work::kMeasure}) {
    Launch launch{
        {.jobs = device_table_ + plan.bytes, .work = work, .job_count = static_cast<uint32_t>(count)}};
    for (const Blocks& blocks : boxes.first(count)) {
      const BlocksJob job{work == kernel::Work::kClear ? EntriesOf(blocks) : blocks, launch.blocks};
      std::memcpy(table_ + plan.bytes, &job, sizeof(job));
      plan.bytes += sizeof(job);
      launch.blocks += TilesOf(job);
    }
    plan.launches.push_back(launch);
  }
  boxes = boxes.subspan(count);
  return plan;
}

void Batch::ReadResults() {
  const auto* outcome = reinterpret_cast<const kernel::Outcome*>(table_);
  const auto* const all_tiles = reinterpret_cast<const Tile*>(table_ + TilesAt());
  for (const Entry& entry : entries_) {
    Task& task = *entry.task;
    task.result.fingerprint = outcome->fingerprint;
    task.result.count = outcome->count;
    task.result.non_finite = outcome->non_finite;
    ++outcome;
    if (task.op == list::Op::kRead && entry.data != nullptr) CopyRows(task, entry.data, /*to_dense=*/false);
    if (task.result.count == 0 || task.result.count > ChangesOf(task)) continue;
    const std::span tiles(all_tiles + entry.tiles.first, entry.tiles.count);
    PutInOrder(tiles, task.result.count, sizeof(uint32_t), entry.positions,
               reinterpret_cast<std::byte*>(task.positions));
    PutInOrder(tiles, task.result.count, task.width, entry.values, task.values);
  }
}

// Tiles list their changes in the order in which they finish, and this puts them in `list` in row-major
// order. They are in `bounced` or, if that is null, already in `list`.
void Batch::PutInOrder(std::span<const Tile> tiles, int64_t count, int width, const std::byte* bounced,
                       std::byte* list) {
  if (bounced == nullptr) {
    if (tiles.size() == 1) return;
    unordered_.assign(list, list + count * width);
  }
  const std::byte* const from = bounced != nullptr ? bounced : unordered_.data();
  for (const Tile& tile : tiles)
    list = std::copy_n(from + int64_t{tile.changes.first} * width, int64_t{tile.changes.count} * width, list);
}

}  // namespace weightsync::executor
