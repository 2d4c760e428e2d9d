#include "tests/agent/executor/scenario.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "tests/agent/executor/reference.h"

namespace weightsync::executor {
namespace {

using list::Op;

constexpr int64_t kGuardBytes = 64;

Scenario::Memories MemoriesOver(std::array<Bytes, kRoles>& bytes) {
  Scenario::Memories memories;
  for (int role = 0; role < kRoles; ++role) memories[role] = {bytes[role].data(), std::ssize(bytes[role])};
  return memories;
}

int64_t SpanOf(const Task& task, const int64_t* strides) {
  return OffsetOf(task, strides, task.elements - 1) + 1;
}

// The exponent's bits, of float8_e5m2, bfloat16 or float16, float32 and float64.
uint32_t SpecialMask(const Task& task) {
  if (task.screen_width == 2) return task.type == list::Type::kFloat16 ? 0x7c00 : 0x7f80;
  return task.screen_width == 1 ? 0x7c : task.screen_width == 4 ? 0x7f800000 : 0x7ff00000;
}

std::string Describe(const Task& task) {
  testing::Message text;
  text << "op " << static_cast<int>(task.op) << ", type " << static_cast<int>(task.box_type) << " to "
       << static_cast<int>(task.type) << ", width " << task.width << ", extent:stride";
  for (int axis = 0; axis < task.axes; ++axis)
    text << " " << task.extent[axis] << ":" << task.box_strides[axis];
  return text.GetString();
}

}  // namespace

Scenario::Scenario(uint64_t seed) : random_(seed) {
  for (const Role role : {kTensors, kWindow, kSlots, kStore}) Take(role, 0);
}

int64_t Scenario::Take(Role role, int64_t bytes, bool misaligned) {
  Bytes& memory = bytes_[role];
  const int64_t end = std::ssize(memory);
  const int64_t offset = end + kGuardBytes + (misaligned ? 1 + static_cast<int64_t>(random_() % 15) : 0);
  memory.resize(list::Aligned(offset + bytes) + kGuardBytes);
  for (int64_t at = end; at < std::ssize(memory); at += 8) StoreBits(&memory[at], 8, random_());
  return offset;
}

// Returns how many elements the strides span.
int64_t Scenario::Arrange(const Task& task, Layout layout, int64_t* strides) {
  std::vector<int> inward(task.axes);
  std::iota(inward.rbegin(), inward.rend(), 0);
  if (layout == Layout::kTransposed) std::rotate(inward.begin(), inward.begin() + 1, inward.end());
  int64_t stride = layout == Layout::kGapped ? 3 : 1;
  for (const int axis : inward) {
    const bool repeats = layout == Layout::kBroadcast && random_() % 2 == 0;
    strides[axis] = repeats ? 0 : stride;
    if (!repeats) stride *= task.extent[axis];
    // Padding that keeps rows aligned, and padding that does not.
    if (layout == Layout::kPadded)
      stride += axis == task.axes - 1 && random_() % 2 == 0 ? 16 - stride % 16 : 1;
  }
  return SpanOf(task, strides);
}

std::vector<uint32_t> Scenario::Choose(int64_t elements, double share) {
  std::vector<uint32_t> chosen;
  for (uint32_t position = 0; position < elements; ++position) {
    if (static_cast<double>(random_() >> 11) < share * 0x1p53) chosen.push_back(position);
  }
  return chosen;
}

Blocks Scenario::AddBlocks(const BlocksRecipe& recipe) {
  const int axes = static_cast<int>(recipe.extent.size());
  Blocks blocks{.axes = axes, .type = recipe.type, .dtype = recipe.dtype};
  Task floats{.axes = axes, .elements = 1}, table = floats;
  for (int i = 0; i < axes; ++i) {
    Blocks::Axis& axis = blocks.axis[i];
    floats.elements *= floats.extent[i] = axis.extent = recipe.extent[i];
    axis.block = i == axes - 1 ? recipe.columns : i == axes - 2 ? recipe.rows : 1;
    axis.phase = recipe.aligned ? 0 : random_() % axis.block;
    table.elements *= table.extent[i] = (axis.phase + axis.extent + axis.block - 1) / axis.block;
  }
  const int width = blocks.width();
  blocks.floats = Take(kTensors, Arrange(floats, recipe.layout, floats.box_strides) * width,
                       recipe.layout == Layout::kMisaligned);
  blocks.table = Take(kTensors, Arrange(table, Layout::kPadded, table.box_strides) * int64_t{sizeof(float)});
  for (int i = 0; i < axes; ++i) {
    blocks.axis[i].stride = floats.box_strides[i];
    blocks.axis[i].table_stride = table.box_strides[i];
  }
  // It has from one digit to more than any type holds.
  const auto number = [&](int exponents) {
    const int digits = 1 + static_cast<int>(random_() % 2 == 0 ? random_() % 6 : random_() % 55);
    return std::ldexp(static_cast<double>(random_() >> (64 - digits)),
                      4 - digits - static_cast<int>(random_() % exponents));
  };
  for (int64_t i = 0; i < floats.elements; ++i) {
    StoreBits(&bytes_[kTensors][blocks.floats + OffsetOf(floats, floats.box_strides, i) * width], width,
              recipe.contents.empty()
                  ? BitsOf(number(i % 4 == 0 ? 16 : 3) * (random_() % 2 == 0 ? 1 : -1), recipe.type)
                  : recipe.contents[i % recipe.contents.size()]);
  }
  for (int64_t i = 0; i < table.elements; ++i) {
    const double factor =
        recipe.factors.empty() ? 0.25 + number(6) : recipe.factors[i % recipe.factors.size()];
    StoreBits(&bytes_[kTensors][blocks.table + OffsetOf(table, table.box_strides, i) * sizeof(float)],
              sizeof(float), BitsOf(factor, list::Type::kFloat32));
  }
  return blocks;
}

void Scenario::AddMeasured(const BlocksRecipe& recipe) { measured_.push_back(AddBlocks(recipe)); }

void Scenario::AddArrangement(Unbound& unbound) {
  Task& task = unbound.task;
  Arrangement& arrangement = arrangements_.emplace_back();
  int digits = 0;
  for (int axis = 0; axis < task.axes; ++axis) {
    arrangement.offset[axis] = random_() % 2 == 0 || task.axes > 3 ? 0 : random_() % 5;
    int64_t left = arrangement.offset[axis] + task.extent[axis];
    const int first = digits;
    while (left > 1) {
      const int64_t radix =
          digits - first == 2 ? left : std::min(left, std::array<int64_t, 5>{2, 2, 3, 8, 32}[random_() % 5]);
      arrangement.extents[digits++] = radix;
      left = (left + radix - 1) / radix;
    }
    std::reverse(arrangement.extents + first, arrangement.extents + digits);
    arrangement.ends[axis] = digits;
  }
  std::vector<int> inward(digits);
  std::iota(inward.rbegin(), inward.rend(), 0);
  // Often the last digit stays innermost, as in a kernel's layout.
  std::shuffle(inward.begin() + (digits > 0 && random_() % 2 == 0 ? 1 : 0), inward.end(), random_);
  int64_t span = 1;
  for (const int digit : inward)
    arrangement.strides[digit] = std::exchange(span, span * arrangement.extents[digit]);
  task.arrangement = &arrangement;
  unbound.box = Take(kTensors, span * task.box_width);
}

void Scenario::AddBox(const Recipe& recipe, Unbound& unbound) {
  Task& task = unbound.task;
  if (recipe.repeats_box) {
    std::ranges::copy(tasks_.back().task.box_strides, task.box_strides);
    task.wave = tasks_.back().task.wave + 1;
    unbound.box = tasks_.back().box;
    task.arrangement = tasks_.back().task.arrangement;
    return;
  }
  const int64_t span = Arrange(task, recipe.layout, task.box_strides);
  if (recipe.arranged) return AddArrangement(unbound);
  if (recipe.codes) {
    unbound.encoding = {AddBlocks(recipe.codes->blocks), recipe.codes->arithmetic, recipe.codes->tail};
    return;
  }
  unbound.box = Take(kTensors, span * task.box_width, recipe.layout == Layout::kMisaligned);
  for (int64_t i = 0; i < task.elements && !recipe.contents.empty(); ++i) {
    StoreBits(&bytes_[kTensors][unbound.box + OffsetOf(task, task.box_strides, i) * task.box_width],
              task.box_width, recipe.contents[i % recipe.contents.size()]);
  }
}

// The data becomes what a read would give, with one bit flipped in each changed element.
void Scenario::AddBase(Unbound& unbound, std::span<const uint32_t> changed) {
  const Memories memories = MemoriesOver(bytes_);
  Task read = Bind(unbound, memories);
  read.op = Op::kRead;
  read.keyed = false;
  RunReference(read);
  for (const uint32_t position : changed) {
    read.data[OffsetOf(read, read.data_strides, position) * read.width + random_() % read.width] ^=
        std::byte{1} << (random_() % 8);
  }
}

// The marks of what lies between the box's elements stay random.
void Scenario::AddMarks(Unbound& unbound, std::span<const uint32_t> changed) {
  Task& task = unbound.task;
  task.first_mark = static_cast<int64_t>(random_() % 100);
  unbound.marks = Take(kTensors, (task.first_mark + SpanOf(task, task.box_strides) + 7) / 8, true);
  for (uint32_t position = 0; position < task.elements; ++position) {
    const int64_t bit = task.first_mark + OffsetOf(task, task.box_strides, position);
    const bool marked = !changed.empty() && changed.front() == position;
    if (marked) changed = changed.subspan(1);
    std::byte& byte = bytes_[kTensors][unbound.marks + bit / 8];
    byte = (byte & ~(std::byte{1} << (bit % 8))) | static_cast<std::byte>(marked ? 1 : 0) << (bit % 8);
  }
}

void Scenario::Add(const Recipe& recipe) {
  Unbound unbound{};
  Task& task = unbound.task;
  task.op = recipe.op;
  task.axes = static_cast<int>(recipe.extent.size());
  task.elements = 1;
  for (int axis = 0; axis < task.axes; ++axis) {
    task.elements *= task.extent[axis] = recipe.extent[axis];
    task.origin[axis] = static_cast<int64_t>(random_() % 2 == 0 ? 0 : random_() % (1 << 30));
  }
  task.box_type = recipe.elements.box_type;
  task.box_width = recipe.elements.box_width;
  task.type = recipe.elements.type;
  task.width = recipe.elements.width;
  task.keyed = recipe.keyed;
  // Few salts, as the boxes of one tensor share theirs, and an executor may keep keys.
  task.salt = 0x9e3779b97f4a7c15 * (random_() % 3);
  task.screen_width = recipe.screen_width;
  task.special = task.special_mask = SpecialMask(task);
  task.result = {0, 0, list::kAllFinite, 0};
  AddBox(recipe, unbound);

  if (list::HasData(task.op)) {
    unbound.role = task.op != Op::kRead && random_() % 2 == 0 ? kStore
                   : random_() % 2 == 0                       ? kSlots
                                                              : kWindow;
    const int64_t span = Arrange(task, recipe.data_layout, task.data_strides);
    unbound.data = Take(unbound.role, span * task.width, recipe.data_layout == Layout::kMisaligned);
  }
  if (list::Lists(task.op) || list::Patches(task.op)) {
    const std::vector<uint32_t> changed = Choose(task.elements, recipe.changed);
    const int64_t spare = list::Lists(task.op) ? recipe.spare_room : 0;
    task.count = std::clamp<int64_t>(std::ssize(changed) + spare, 0, task.elements);
    unbound.changes = Take(kWindow, list::ChangesBytes(task.count, task.width));
    if (task.op == Op::kDiff) AddBase(unbound, changed);
    if (task.op == Op::kMarked && recipe.has_marks) AddMarks(unbound, changed);
    if (list::Patches(task.op))
      std::ranges::copy(std::as_bytes(std::span(changed)), &bytes_[kWindow][unbound.changes]);
  }
  tasks_.push_back(unbound);
}

Blocks Scenario::Bind(Blocks blocks, const Memories& memories) {
  blocks.floats += reinterpret_cast<uint64_t>(memories[kTensors].data);
  blocks.table += reinterpret_cast<uint64_t>(memories[kTensors].data);
  return blocks;
}

Task Scenario::Bind(const Unbound& unbound, const Memories& memories) const {
  Task task = unbound.task;
  if (unbound.encoding) {
    Encoding& encoding = encodings_.emplace_back(*unbound.encoding);
    encoding.blocks = Bind(encoding.blocks, memories);
    task.encoding = &encoding;
  } else {
    task.box = memories[kTensors].data + unbound.box;
  }
  if (list::HasData(task.op)) {
    task.memory = &memories[unbound.role];
    task.data = task.memory->data + unbound.data;
  }
  if (list::Lists(task.op) || list::Patches(task.op)) {
    task.positions = reinterpret_cast<uint32_t*>(memories[kWindow].data + unbound.changes);
    task.values = memories[kWindow].data + unbound.changes + list::ValuesAt(task.count);
  }
  if (unbound.marks >= 0) task.marks = memories[kTensors].data + unbound.marks;
  return task;
}

std::vector<Task> Scenario::Bind(const Memories& memories) const {
  std::vector<Task> tasks;
  tasks.reserve(tasks_.size());
  for (const Unbound& unbound : tasks_) tasks.push_back(Bind(unbound, memories));
  return tasks;
}

Scenario::Memories Scenario::Place(Rig& rig) const {
  Memories memories;
  for (const Role role : {kTensors, kWindow, kSlots, kStore}) memories[role] = rig.Place(role, bytes_[role]);
  return memories;
}

void Scenario::Compare(Rig& rig, const Memories& memories, std::span<const Task> tasks) const {
  std::array<Bytes, kRoles> expected = bytes_;
  std::array<Bytes, kRoles> found;
  for (int role = 0; role < kRoles; ++role) found[role] = rig.Fetch(memories[role]);
  const Memories own = MemoriesOver(expected);
  for (const Blocks& blocks : measured_) MeasureReference(Bind(blocks, own));
  for (size_t i = 0; i < tasks_.size(); ++i) {
    Task task = Bind(tasks_[i], own);
    RunReference(task);
    const list::Result& result = tasks[i].result;
    ASSERT_EQ(std::tuple(result.fingerprint, result.count, result.non_finite),
              std::tuple(task.result.fingerprint, task.result.count, task.result.non_finite))
        << "task " << i << ": " << Describe(task);
    if (list::Lists(task.op) && result.count > task.count) {  // Its room may then hold anything.
      const std::byte* const room = &found[kWindow][tasks_[i].changes];
      std::copy_n(room, task.count * sizeof(uint32_t), reinterpret_cast<std::byte*>(task.positions));
      std::copy_n(room + list::ValuesAt(task.count), task.count * task.width, task.values);
    }
  }
  for (int role = 0; role < kRoles; ++role) {
    ASSERT_EQ(std::ranges::mismatch(expected[role], found[role]).in1 - expected[role].begin(),
              std::ssize(expected[role]))
        << "That is the first wrong byte in the memory of role " << role << ".";
  }
}

std::vector<list::Result> Scenario::Check(Rig& rig) const {
  const Memories memories = Place(rig);
  std::vector<Task> tasks = Bind(memories);
  std::vector<Blocks> boxes = measured_;
  for (Blocks& blocks : boxes) blocks = Bind(blocks, memories);
  EXPECT_NO_THROW(rig.executor().Measure(boxes));
  EXPECT_NO_THROW(rig.executor().Run(tasks, memories[kWindow]));
  Compare(rig, memories, tasks);
  for (const Memory& memory : memories) rig.Remove(memory);
  std::vector<list::Result> results(tasks.size());
  std::ranges::transform(tasks, results.begin(), &Task::result);
  return results;
}

}  // namespace weightsync::executor
