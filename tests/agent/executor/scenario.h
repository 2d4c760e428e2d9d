#pragma once

#include <array>
#include <deque>
#include <optional>
#include <random>

#include "tests/agent/executor/rig.h"

namespace weightsync::executor {

struct Elements {
  list::Type box_type;
  int box_width;
  list::Type type = box_type;
  int width = box_width;
};

// How a box lies in its shard.
enum class Layout { kDense, kPadded, kMisaligned, kTransposed, kGapped, kBroadcast };

// A box of floats in blocks, as a test asks for it. It begins anywhere in a block, unless it is `aligned`.
struct BlocksRecipe {
  std::vector<int64_t> extent;
  list::Type type = list::Type::kFloat32;
  list::Type dtype = list::Type::kBfloat16;
  uint32_t rows = 128;
  uint32_t columns = 128;
  bool aligned = true;
  Layout layout = Layout::kDense;
  // The floats' bits and the table's, repeated as needed. Without them both lie about 1, and make many ties.
  std::vector<uint64_t> contents;
  std::vector<float> factors;
};

struct CodesRecipe {
  BlocksRecipe blocks;
  codes::Arithmetic arithmetic;
  uint32_t tail = 0;
};

// One task, as a test asks for it.
struct Recipe {
  list::Op op;
  std::vector<int64_t> extent;
  Elements elements = {list::Type::kBfloat16, 2};
  Layout layout = Layout::kDense;
  Layout data_layout = Layout::kDense;  // One of the first three.
  bool keyed = true;
  int screen_width = 0;
  // The box's elements, repeated as needed. Without them they are random.
  std::vector<uint64_t> contents;
  double changed = 0.05;   // The share of elements that differ, are marked or are patched.
  int64_t spare_room = 3;  // Beyond the changes that there are to list. It may be negative.
  bool has_marks = true;
  bool repeats_box = false;  // Of the task before it, in the next wave.
  // The box is encoded from these. The first of `extent` are theirs, and the rest fit in their rows.
  std::optional<CodesRecipe> codes;
  // The box is a part of an arranged shard, with random digits in a random order.
  bool arranged = false;
};

// A list of tasks, and all the memory that they use. Random bytes lie round every box and buffer.
class Scenario {
 public:
  using Memories = std::array<Memory, kRoles>;

  explicit Scenario(uint64_t seed);

  void Add(const Recipe& recipe);
  // It is measured before the tasks run.
  void AddMeasured(const BlocksRecipe& recipe);

  // Runs the list on the rig and on the reference, and expects the same results and the same bytes
  // everywhere. Returns the rig's results.
  std::vector<list::Result> Check(Rig& rig) const;

  // These are the steps of Check. The tasks point into `memories`.
  Memories Place(Rig& rig) const;
  std::vector<Task> Bind(const Memories& memories) const;
  void Compare(Rig& rig, const Memories& memories, std::span<const Task> tasks) const;

 private:
  // A task whose pointers are still offsets.
  struct Unbound {
    Task task;
    int64_t box;
    Role role;
    int64_t data;
    int64_t changes;
    int64_t marks = -1;
    std::optional<Encoding> encoding;
  };

  int64_t Take(Role role, int64_t bytes, bool misaligned = false);
  int64_t Arrange(const Task& task, Layout layout, int64_t* strides);
  std::vector<uint32_t> Choose(int64_t elements, double share);
  void AddBox(const Recipe& recipe, Unbound& unbound);
  void AddBase(Unbound& unbound, std::span<const uint32_t> changed);
  void AddMarks(Unbound& unbound, std::span<const uint32_t> changed);
  Blocks AddBlocks(const BlocksRecipe& recipe);
  void AddArrangement(Unbound& unbound);
  static Blocks Bind(Blocks blocks, const Memories& memories);
  Task Bind(const Unbound& unbound, const Memories& memories) const;

  std::mt19937_64 random_;
  std::array<Bytes, kRoles> bytes_;
  std::vector<Unbound> tasks_;
  std::vector<Blocks> measured_;  // Their addresses too are offsets.
  // What tasks point to.
  std::deque<Arrangement> arrangements_;
  mutable std::deque<Encoding> encodings_;
};

}  // namespace weightsync::executor
