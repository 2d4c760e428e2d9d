#include "agent/executor/parser.h"

#include <algorithm>
#include <string>

#include "agent/executor/cast.h"
#include "agent/kernels/elements.h"

namespace weightsync::executor {
namespace {

using list::Op;
using list::Type;

template <typename T>
T* At(uint64_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(*-int-to-ptr)
}

bool IsFloat(Type type) { return type != Type::kBits && type <= Type::kFloat64; }

bool Holds(const Memory& memory, uint64_t offset, uint64_t bytes) {
  const auto size = static_cast<uint64_t>(memory.bytes);
  return offset <= size && bytes <= size - offset;
}

class StepParser {
 public:
  StepParser(const Scope& scope, const Memory& list, size_t number, const list::Step& step)
      : scope_(scope), list_(list), number_(number), step_(step) {}

  void Parse(const std::byte* axes, ParsedList& out) const {
    Task& task = out.tasks.emplace_back();
    Location& location = out.locations.emplace_back();
    Require(step_.op <= Op::kSet, "has an unknown op");
    Require(scope_.writable || !Writes(step_.op), "would write to the trainer's tensors");
    Require(step_.shard < scope_.shards.size() && scope_.shards[step_.shard].axes != 0,
            "names a shard that this rank does not have");
    const ws_shard& shard = scope_.shards[step_.shard];
    location.shard = step_.shard;
    location.device = shard.device;
    task.op = step_.op;
    task.keyed = step_.keyed != 0;
    task.salt = step_.salt;
    task.result = {0, 0, list::kAllFinite, 0};
    ParseTypes(shard, task);
    const int64_t first = ParseBox(shard, axes, task, location);
    if (shard.kind == WS_ENCODED) {
      ParseEncoding(*At<const ws_encoding>(shard.address), task, location, out.encodings.emplace_back());
    } else if (shard.kind == WS_ARRANGED) {
      ParseArrangement(*At<const ws_arrangement>(shard.address), task, location,
                       out.arrangements.emplace_back());
    } else {
      task.box = At<std::byte>(shard.address + first * shard.width);
    }
    if (HasData(step_.op)) ParseData(task);
    if (Lists(step_.op) || Patches(step_.op)) ParseChanges(task);
    if (step_.op == Op::kMarked) ParseMarks(first, task);
  }

 private:
  void Require(bool holds, const char* fault) const {
    if (holds) [[likely]]
      return;
    throw Failure("step " + std::to_string(number_) + " of the agent's list, for shard " +
                  std::to_string(step_.shard) + ", " + fault + ".");
  }

  void ParseTypes(const ws_shard& shard, Task& task) const {
    task.box_type = static_cast<Type>(shard.type);
    task.box_width = shard.width;
    task.type = step_.type;
    task.width = step_.width;
    if (task.type == task.box_type) {
      Require(task.width == task.box_width, "has elements of another width than the shard's");
    } else {
      Require(!Writes(step_.op) && IsFloat(task.box_type) && IsFloat(task.type) &&
                  task.width == cast::WidthOf(task.type),
              "asks for a cast that cannot be made");
    }
    task.screen_width = step_.screen_width;
    task.special_mask = step_.special_mask;
    task.special = step_.special;
    Require(task.screen_width == 0 || task.screen_width == task.width ||
                (task.screen_width == 4 && task.width == 8),
            "screens numbers that its elements do not hold");
  }

  // Returns how many elements of the shard's memory lie before the box.
  int64_t ParseBox(const ws_shard& shard, const std::byte* axes, Task& task, Location& location) const {
    Require(step_.axes == shard.axes, "has another number of axes than the shard");
    task.axes = step_.axes;
    task.elements = 1;
    int64_t first = 0;
    for (int i = 0; i < task.axes; ++i) {
      const auto axis = kernels::LoadElement<list::Axis>(axes, i);
      Require(axis.extent > 0 && int64_t{axis.offset} + axis.extent <= shard.axis[i].extent,
              "points outside the shard");
      task.elements *= axis.extent;
      Require(task.elements * task.width <= list::kMaxStepBytes, "is larger than a step may be");
      location.offset[i] = axis.offset;
      task.extent[i] = axis.extent;
      task.origin[i] = axis.origin;
      task.data_strides[i] = axis.stride;
      task.box_strides[i] = axis.extent == 1 ? 1 : shard.axis[i].stride;
      first += axis.offset * shard.axis[i].stride;
    }
    return first;
  }

  void ParseEncoding(const ws_encoding& shard, Task& task, Location& location, Encoding& encoding) const {
    Require(!Writes(step_.op), "would write to codes that are made as they are read");
    const auto code = static_cast<codes::Code>(shard.code);
    encoding = {ParseBlocks(scope_, shard.blocks),
                {code, shard.multiplies != 0, shard.rounds != 0, shard.adds_zero != 0, shard.low, shard.high},
                shard.tail};
    Blocks& blocks = encoding.blocks;
    const int last = blocks.axes - 1;
    for (int i = 0; i < last; ++i)
      blocks.Narrow(i, location.offset[i], static_cast<uint32_t>(task.extent[i]));
    const uint32_t element = shard.tail == 0 ? location.offset[last]
                                             : location.offset[last] * shard.tail + location.offset[last + 1];
    const uint32_t first = element * codes::PackingOf(code);
    blocks.Narrow(last, first, blocks.columns().extent - first);
    task.encoding = &encoding;
    location.device = scope_.shards[shard.blocks.shard].device;
  }

  void ParseArrangement(const ws_arrangement& shard, Task& task, const Location& location,
                        Arrangement& arrangement) const {
    Require(step_.op != Op::kMarked, "asks for marks that this rank does not keep");
    for (int i = 0; i < shard.ends[task.axes - 1]; ++i) {
      arrangement.extents[i] = static_cast<uint32_t>(shard.digit[i].extent);
      arrangement.strides[i] = shard.digit[i].stride;
    }
    std::copy_n(shard.ends, task.axes, arrangement.ends);
    std::copy_n(location.offset, task.axes, arrangement.offset);
    task.box = At<std::byte>(shard.address);
    task.arrangement = &arrangement;
  }

  void ParseData(Task& task) const {
    const auto found = scope_.memories.find(step_.memory);
    Require(found != scope_.memories.end(), "names memory that this rank has not been given");
    const Memory& memory = found->second;
    Require(memory.writable || step_.op != Op::kRead, "would write to memory that is read-only");
    Require(task.data_strides[task.axes - 1] == 1, "has rows with gaps");
    uint64_t span = 1;
    for (int i = 0; i < task.axes; ++i) span += (task.extent[i] - 1) * task.data_strides[i];
    Require(Holds(memory, step_.data, span * task.width), "points outside its memory");
    task.memory = &memory;
    task.data = memory.data + step_.data;
  }

  void ParseChanges(Task& task) const {
    task.count = step_.count;
    Require(task.count <= task.elements, "counts more changes than it has elements");
    Require(step_.changes % list::kAlignment == 0 &&
                Holds(list_, step_.changes, list::ChangesBytes(task.count, task.width)),
            "has changes that lie outside the window");
    task.positions = reinterpret_cast<uint32_t*>(list_.data + step_.changes);
    task.values = list_.data + step_.changes + list::ValuesAt(task.count);
    Require(!Patches(step_.op) || kernels::RiseBelow(task.positions, task.count, task.elements),
            "has positions that do not rise, or that lie outside its box");
  }

  void ParseMarks(int64_t first, Task& task) const {
    Require(scope_.marks != nullptr && scope_.marks[step_.shard].first >= 0,
            "asks for marks that this rank does not keep");
    const ws_marks& marks = scope_.marks[step_.shard];
    task.marks = At<const std::byte>(marks.address);
    task.first_mark = marks.first + first;
  }

  const Scope& scope_;
  const Memory& list_;
  const size_t number_;
  const list::Step& step_;
};

bool SameBox(const Task& a, const Task& b) {
  if (a.encoding != nullptr || b.encoding != nullptr) return false;  // Nothing writes those.
  if (a.arrangement != nullptr && b.arrangement != nullptr &&
      !std::ranges::equal(a.arrangement->offset, b.arrangement->offset))
    return false;
  return a.box == b.box && a.axes == b.axes && std::equal(a.extent, a.extent + a.axes, b.extent);
}

void RequireOfList(bool holds, const char* fault) {
  if (!holds) throw Failure(std::string("the agent's list ") + fault + ".");
}

// A list may not both patch and fill the window, or one step could rewrite the positions of a later one after
// they have been checked.
void RequireStablePositions(const std::vector<Task>& tasks) {
  const auto fills_window = [](const Task& task) { return task.op == Op::kRead || Lists(task.op); };
  const auto patches = [](const Task& task) { return Patches(task.op); };
  RequireOfList(std::ranges::none_of(tasks, fills_window) || std::ranges::none_of(tasks, patches),
                "both patches and reads");
}

}  // namespace

Blocks ParseBlocks(const Scope& scope, const ws_blocks& box) {
  const auto require = [&](bool holds, const char* fault) {
    if (!holds) throw Failure("cannot quantise shard " + std::to_string(box.shard) + ": " + fault + ".");
  };
  require(box.shard < scope.shards.size(), "this rank does not have it");
  const ws_shard& shard = scope.shards[box.shard];
  Blocks blocks{shard.address, box.table, box.axes, static_cast<Type>(shard.type),
                static_cast<Type>(box.dtype)};
  require(shard.kind == WS_STRIDED && IsFloat(blocks.type) && IsFloat(blocks.dtype),
          "it is not a tensor of floats");
  require(box.axes >= 2 && box.axes == shard.axes, "it has another number of axes than the box");
  require(shard.device == box.device || shard.device == WS_OTHER, "its table of scales is on another device");
  uint64_t rows = 1;
  for (int i = 0; i < box.axes; ++i) {
    const auto [offset, extent, block, phase, table_stride] = box.axis[i];
    const auto own = shard.axis[box.transposed != 0 && i >= box.axes - 2 ? 2 * box.axes - 3 - i : i];
    require(extent > 0 && int64_t{offset} + extent <= own.extent, "the box lies outside it");
    if (i < box.axes - 1) rows *= extent;
    require(phase < block && uint64_t{phase} + extent <= INT32_MAX && rows <= INT32_MAX,
            "the box or its blocks are too large");
    blocks.floats += offset * own.stride * blocks.width();
    blocks.axis[i] = {own.stride, table_stride, extent, block, phase};
  }
  return blocks;
}

void ParseList(const Scope& scope, uint32_t memory, int64_t offset, int64_t bytes, ParsedList& out) {
  out.tasks.clear();
  out.locations.clear();
  out.encodings.clear();
  out.arrangements.clear();
  const auto found = scope.memories.find(memory);
  RequireOfList(found != scope.memories.end() && found->second.writable && !found->second.on_device,
                "is not in a window");
  const Memory& list = found->second;
  RequireOfList(offset % list::kAlignment == 0 && Holds(list, offset, bytes), "lies outside the window");
  const std::byte* next = list.data + offset;
  for (const std::byte* const end = next + bytes; next != end;) {
    RequireOfList(end - next >= list::StepBytes(0), "is cut short");
    const auto step = kernels::LoadElement<list::Step>(next);
    RequireOfList(end - next >= list::StepBytes(step.axes), "is cut short");
    RequireOfList(std::ssize(out.tasks) < list::kMaxSteps, "has too many steps");
    const size_t number = out.tasks.size();
    StepParser(scope, list, number, step).Parse(next + sizeof(step), out);
    Task& task = out.tasks.back();
    if (number > 0 && SameBox(out.tasks[number - 1], task)) task.wave = out.tasks[number - 1].wave + 1;
    next += list::StepBytes(step.axes);
  }
  RequireStablePositions(out.tasks);
  const int64_t results = offset + list::Aligned(bytes);
  RequireOfList(Holds(list, results, out.tasks.size() * sizeof(list::Result)), "has no room for its results");
  out.memory = &list;
  out.results = list.data + results;
}

}  // namespace weightsync::executor
