// Every executor gives the reference's bits, and touches no other byte.

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "tests/agent/executor/scenario.h"

namespace weightsync::executor {
namespace {

using list::Op;
using list::Type;

constexpr Op kOps[] = {Op::kFingerprint, Op::kRead, Op::kDiff, Op::kMarked, Op::kWrite, Op::kAdd, Op::kSet};
constexpr Elements kFloats[] = {
    {Type::kFloat16, 2}, {Type::kBfloat16, 2}, {Type::kFloat32, 4}, {Type::kFloat64, 8}};
constexpr Elements kBits[] = {{Type::kBits, 1}, {Type::kBits, 2}, {Type::kBits, 4}, {Type::kBits, 8}};
constexpr Elements kNarrowed = {Type::kFloat32, 4, Type::kBfloat16, 2};
constexpr Layout kLayouts[] = {Layout::kDense,      Layout::kPadded, Layout::kMisaligned,
                               Layout::kTransposed, Layout::kGapped, Layout::kBroadcast};

Elements CastOf(const Elements& from, const Elements& to) {
  return {from.type, from.width, to.type, to.width};
}

Recipe RandomRecipe(std::mt19937_64& random) {
  const auto below = [&](uint64_t end) { return static_cast<int64_t>(random() % end); };
  Recipe recipe{kOps[below(std::size(kOps))]};
  recipe.extent.resize(below(2) == 0 ? 1 + below(3) : 1 + below(list::kMaxAxes));
  int64_t room = int64_t{1} << below(14);
  for (auto extent = recipe.extent.rbegin(); extent != recipe.extent.rend(); ++extent) {
    const int64_t most = std::ssize(recipe.extent) > 3 ? std::min<int64_t>(room, 5) : room;
    *extent =
        below(3) == 0 ? int64_t{1} << below(std::bit_width(static_cast<uint64_t>(most))) : 1 + below(most);
    room /= *extent;
  }
  const bool writes = list::Writes(recipe.op);
  const Elements from = below(3) == 0 ? kBits[below(4)] : kFloats[below(4)];
  recipe.elements = writes || from.type == Type::kBits ? from : CastOf(from, kFloats[below(4)]);
  recipe.layout = kLayouts[below(std::size(kLayouts) - (writes ? 1 : 0))];
  recipe.data_layout = kLayouts[below(3)];
  recipe.keyed = below(4) != 0;
  if (below(3) == 0)
    recipe.screen_width = recipe.elements.width == 8 && below(2) == 0 ? 4 : recipe.elements.width;
  recipe.changed = std::array{0.0, 0.002, 0.05, 0.5, 1.0}[below(5)];
  recipe.spare_room = std::array{-50, -1, 0, 0, 1, 50}[below(6)];
  recipe.has_marks = below(8) != 0;
  return recipe;
}

constexpr codes::Code kCodes[] = {codes::Code::kE4M3, codes::Code::kInt4, codes::Code::kE2M1};

BlocksRecipe RandomBlocks(std::mt19937_64& random) {
  constexpr std::pair<uint32_t, uint32_t> kBlocks[] = {
      {128, 128}, {128, 128}, {5, 64}, {16, 3}, {1, 1}, {1, 16}, {1, 32}, {1, 128}, {1, 9000}, {9000, 9000}};
  constexpr std::pair<int64_t, int64_t> kExtents[] = {{1, 1},   {150, 9},  {9, 64},  {7, 201},
                                                      {6, 384}, {2, 2112}, {1, 4200}};
  const auto [block_rows, block_columns] = kBlocks[random() % std::size(kBlocks)];
  const auto [rows, columns] = kExtents[random() % std::size(kExtents)];
  BlocksRecipe recipe{.extent = std::vector<int64_t>(random() % 3 == 0 ? 1 + random() % 2 : 0, 2),
                      .type = kFloats[random() % 2 == 0 ? 1 + random() % 2 : random() % 4].type,
                      .dtype = kFloats[random() % 2 == 0 ? 1 : random() % 4].type,
                      .rows = block_rows,
                      .columns = block_columns,
                      .aligned = random() % 2 == 0,
                      .layout = kLayouts[random() % 3 == 0 ? 0 : random() % std::size(kLayouts)]};
  recipe.extent.insert(recipe.extent.end(), {rows, columns});
  return recipe;
}

// The bits of `flags` choose multiplies, rounds and adds_zero.
codes::Arithmetic ArithmeticOf(codes::Code code, uint64_t flags) {
  return {code,
          (flags & 1) != 0,
          (flags & 2) != 0,
          (flags & 4) != 0,
          codes::LowestOf(code),
          codes::HighestOf(code)};
}

// A task on all the codes. With a tail, on the first `kept` elements of each whole group.
Recipe Encoded(Op op, const CodesRecipe& codes, int64_t kept = 0) {
  const int packing = codes::PackingOf(codes.arithmetic.code);
  Recipe recipe{.op = op,
                .extent = codes.blocks.extent,
                .elements = {Type::kBits, codes::WidthOf(codes.arithmetic.code)},
                .codes = codes};
  recipe.extent.back() = (recipe.extent.back() + packing - 1) / packing;
  if (codes.tail != 0) {
    recipe.extent.back() /= codes.tail;
    recipe.extent.push_back(kept);
  }
  return recipe;
}

// For each exponent and sign: the mantissas at, just under and just over a tie at every bit, odd and even.
std::vector<uint64_t> EdgesOf(int exponent_bits, int mantissa_bits, const std::vector<uint64_t>& exponents) {
  const uint64_t all = (uint64_t{1} << mantissa_bits) - 1;
  std::vector<uint64_t> edges;
  for (const uint64_t exponent : exponents) {
    for (int bit = 0; bit < mantissa_bits; ++bit) {
      const uint64_t tie = uint64_t{1} << bit;
      for (const uint64_t mantissa :
           {tie - 1, tie, tie + 1, 3 * tie - 1, 3 * tie, 3 * tie + 1, all - tie, all - tie + 1})
        edges.push_back((edges.size() / 3 % 2 << exponent_bits | exponent) << mantissa_bits |
                        (mantissa & all));
    }
  }
  return edges;
}

std::vector<uint64_t> Numbers(uint64_t first, uint64_t count) {
  std::vector<uint64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

std::vector<uint64_t> HardNumbersOf(Type type) {
  if (type == Type::kFloat32) return EdgesOf(8, 23, Numbers(0, 256));
  if (type != Type::kFloat64) return Numbers(0, 1 << 16);
  // Round the ends of each narrower type's range, and of its own.
  std::vector<uint64_t> exponents = {0, 1, 1023, 1023 + 15, 1023 + 16, 1023 + 127, 1023 + 128, 2046, 2047};
  for (const uint64_t exponent : Numbers(1023 - 152, 28)) exponents.push_back(exponent);
  for (const uint64_t exponent : Numbers(1023 - 27, 15)) exponents.push_back(exponent);
  return EdgesOf(11, 52, exponents);
}

TEST_P(ExecutorTest, AgreesWithTheReferenceOnRandomLists) {
  for (uint64_t seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    Scenario scenario(seed);
    for (int i = 0; i < 80; ++i) scenario.Add(RandomRecipe(random));
    scenario.Check(*rig_);
  }
}

TEST_P(ExecutorTest, CastsNaNsSubnormalsTiesAndInfinities) {
  for (const Elements& from : kFloats) {
    Scenario scenario(1);
    const std::vector<uint64_t> numbers = HardNumbersOf(from.type);
    for (const Elements& to : kFloats) {
      // Rows of three take an executor's path for single elements, and a long row its vectors.
      for (const int64_t columns : {int64_t{3}, std::ssize(numbers)}) {
        scenario.Add({.op = Op::kRead,
                      .extent = {(std::ssize(numbers) + columns - 1) / columns, columns},
                      .elements = CastOf(from, to),
                      .data_layout = Layout::kPadded,
                      .keyed = false,
                      .contents = numbers});
      }
    }
    scenario.Check(*rig_);
  }
}

TEST_P(ExecutorTest, MeasuresRandomBlocks) {
  std::mt19937_64 random(7);
  Scenario scenario(7);
  for (int i = 0; i < 120; ++i) scenario.AddMeasured(RandomBlocks(random));
  scenario.AddMeasured({.extent = {270, 2100}, .aligned = false});  // In several of a GPU's tiles.
  scenario.Check(*rig_);
}

TEST_P(ExecutorTest, MeasuresNaNsInfinitiesAndSizesThatRoundToThem) {
  Scenario scenario(8);
  for (const Elements& from : kFloats) {
    const std::vector<uint64_t> numbers = HardNumbersOf(from.type);
    for (const Elements& to : kFloats) {
      scenario.AddMeasured({.extent = {std::ssize(numbers) / 256, 256},
                            .type = from.type,
                            .dtype = to.type,
                            .rows = 1,
                            .columns = to.width == 2 ? 2U : 16U,
                            .contents = numbers});
    }
  }
  scenario.Check(*rig_);
}

TEST_P(ExecutorTest, MeasuresMoreBoxesThanAListHasSteps) {
  Scenario scenario(9);
  for (int64_t i = 0; i < 2 * list::kMaxSteps; ++i)
    scenario.AddMeasured({.extent = {1, 1 + i % 3}, .columns = 2});
  scenario.Check(*rig_);
}

TEST_P(ExecutorTest, EncodesRandomBlocksForEveryOpThatReads) {
  std::mt19937_64 random(10);
  Scenario scenario(10);
  for (int i = 0; i < 150; ++i) {
    CodesRecipe codes{RandomBlocks(random), ArithmeticOf(kCodes[random() % 3], random())};
    if (random() % 8 == 0) codes.arithmetic.low = -3;
    if (random() % 4 == 0 && codes.blocks.extent.back() >= 128) codes.tail = 16;
    Recipe recipe = Encoded(kOps[random() % 4], codes, random() % 3 == 0 ? 5 : 16);
    recipe.data_layout = kLayouts[random() % 3];
    recipe.keyed = random() % 4 != 0;
    recipe.screen_width = random() % 2 == 0 ? recipe.elements.width : 0;
    scenario.Add(recipe);
  }
  scenario.Add(Encoded(Op::kDiff, {{.extent = {270, 600}}, ArithmeticOf(kCodes[0], 1)}));
  scenario.Add(Encoded(Op::kDiff,
                       {{.extent = {150, 96}, .rows = 1, .columns = 32, .layout = Layout::kTransposed},
                        ArithmeticOf(kCodes[2], 0),
                        16},
                       16));
  scenario.Check(*rig_);
}

TEST_P(ExecutorTest, EncodesTiesZerosNaNsAndInfinities) {
  // Every bfloat16 from far below the least code to above the largest, and then the ends of its range.
  std::vector<uint64_t> numbers;
  for (const uint64_t bits : Numbers(0x3a00, 0xa80)) numbers.push_back(bits << 16 | (bits / 128 % 2) << 31);
  numbers.insert(numbers.end(), {0, 0x80000000, 0x80000001, 0x80010000, 0x7f7fffff, 0xff800000});
  numbers.resize(2880, 0x80000000);
  const float infinity = std::numeric_limits<float>::infinity();
  Scenario scenario(11);
  for (const codes::Code code : kCodes) {
    for (uint64_t flags = 0; flags < 8; ++flags) {
      const Type dtype = kFloats[(flags + flags / 4) % 3].type;
      const BlocksRecipe blocks{.extent = {2, 2880},
                                .dtype = dtype,
                                .rows = 1,
                                .columns = 2880,
                                .contents = numbers,
                                .factors = {1, 1.0009F}};
      scenario.Add(Encoded(Op::kRead, {blocks, ArithmeticOf(code, flags)}));
      // The fastest loops leave a run with a NaN to slower ones, so each row has one cause.
      std::vector<uint64_t> rows(7 * 128, 0xbf800000);
      rows[3] = 0x7fffffff, rows[128 + 70] = 0xff800001, rows[2 * 128 + 127] = 0,
      rows[3 * 128 + 17] = 0x7f800000;
      rows[5 * 128] = 0x80000000, rows[5 * 128 + 1] = 0x8d000000, rows[6 * 128] = 0x8d000000;
      const BlocksRecipe special{.extent = {7, 128},
                                 .dtype = dtype,
                                 .rows = 1,
                                 .contents = rows,
                                 .factors = {1, 1, 0, infinity, NAN, 1e-30F, 1e30F}};
      scenario.Add(Encoded(Op::kRead, {special, ArithmeticOf(code, flags)}));
    }
  }
  scenario.Check(*rig_);
}

TEST_P(ExecutorTest, TakesArrangedShardsForEveryOpButMarks) {
  std::mt19937_64 random(12);
  Scenario scenario(12);
  for (int i = 0; i < 150; ++i) {
    Recipe recipe = RandomRecipe(random);
    recipe.arranged = true;
    if (recipe.op != Op::kMarked) scenario.Add(recipe);
  }
  for (const Op op : {Op::kWrite, Op::kAdd, Op::kRead})
    scenario.Add({.op = op, .extent = {70, 1024}, .repeats_box = op != Op::kWrite, .arranged = true});
  // More than the table of a GPU has room for at once.
  for (int64_t i = 0; i < 3000; ++i) scenario.Add({.op = Op::kWrite, .extent = {2, 3}, .arranged = true});
  scenario.Check(*rig_);
}

TEST_P(ExecutorTest, TakesLongRowsManyRowsAndTheLargestStep) {
  const std::vector<int64_t> extents[] = {{2, 66'001}, {37, 4104}, {3, 700, 24}, {1500, 1}};
  for (const Op op : kOps) {
    Scenario scenario(2);
    for (const auto& extent : extents) {
      scenario.Add({.op = op, .extent = extent, .layout = Layout::kPadded, .data_layout = Layout::kPadded});
    }
    if (!list::Writes(op)) scenario.Add({.op = op, .extent = {70, 2048}, .elements = kNarrowed});
    if (!list::Writes(op))
      scenario.Add({.op = op, .extent = {75, 320}, .elements = kNarrowed, .layout = Layout::kPadded});
    scenario.Add({.op = op, .extent = {131, 1030}, .elements = kBits[0], .layout = Layout::kTransposed});
    scenario.Add({.op = op, .extent = {list::kMaxStepBytes / 8}, .elements = kBits[3]});
    scenario.Check(*rig_);
  }
}

TEST_P(ExecutorTest, ListsChangesOnlyIfThereIsRoomForAllAndAlwaysCountsThem) {
  constexpr uint32_t kElements = 9 * 5000;
  for (const Op op : {Op::kDiff, Op::kMarked}) {
    Scenario scenario(3);
    for (const int64_t spare : {0, -1, -30'000, -int{kElements}})
      scenario.Add({.op = op, .extent = {9, 5000}, .elements = kBits[3], .changed = 1, .spare_room = spare});
    for (const list::Result& result : scenario.Check(*rig_)) EXPECT_EQ(result.count, kElements);
  }
}

TEST_P(ExecutorTest, FindsTheFirstNonFiniteNumberAfterTheCast) {
  struct Case {
    Elements elements;
    int screen_width;
    uint64_t finite;
    uint64_t special;
  };
  constexpr Case kCases[] = {
      {kBits[0], 1, 0x7b, 0xfc},
      {kFloats[0], 2, 0x7bff, 0x7c01},
      {kFloats[1], 2, 0x7f7f, 0xff80},
      {kFloats[2], 4, 0x7f7fffff, 0x7f800000},
      {kFloats[3], 8, 0x7fefffff7ff00000, 0x7ff0000000000000},
      {kBits[3], 4, 0x7f7fffff7f7fffff, 0x000000007f800000},  // The parts of a complex number.
      {kBits[3], 4, 0x7f7fffff7f7fffff, 0x7fc0000000000000},
      {kNarrowed, 2, 0x7f7f0000, 0x7f7fffff},  // Finite until it is rounded.
  };
  constexpr uint32_t kFirsts[] = {0, 20'011, 601 * 37 - 1, list::kAllFinite};
  for (const Case& one : kCases) {
    Scenario scenario(4);
    for (const uint32_t first : kFirsts) {
      std::vector<uint64_t> contents(601 * 37, one.finite);
      for (uint64_t position = first; position < contents.size(); position += 1001)
        contents[position] = one.special;
      scenario.Add({.op = Op::kFingerprint,
                    .extent = {601, 37},
                    .elements = one.elements,
                    .keyed = false,
                    .screen_width = one.screen_width,
                    .contents = contents});
    }
    const std::vector<list::Result> results = scenario.Check(*rig_);
    for (size_t i = 0; i < results.size(); ++i) EXPECT_EQ(results[i].non_finite, kFirsts[i]);
  }
}

TEST_P(ExecutorTest, FindsTheOnlyNonFiniteByteInADiff) {
  Scenario scenario(13);
  for (const uint64_t special : {0x7b, 0x7c, 0xff}) {
    std::vector<uint64_t> contents(3 * 2048, 0xfb);
    contents[4000] = special;
    scenario.Add({.op = Op::kDiff,
                  .extent = {3, 2048},
                  .elements = kBits[0],
                  .screen_width = 1,
                  .contents = contents});
  }
  const std::vector<list::Result> results = scenario.Check(*rig_);
  EXPECT_EQ(results[0].non_finite, list::kAllFinite);
  EXPECT_EQ(results[1].non_finite, 4000);
  EXPECT_EQ(results[2].non_finite, 4000);
}

TEST_P(ExecutorTest, RunsTheTasksOfOneBoxInOrder) {
  Scenario scenario(5);
  for (const Layout layout : {Layout::kDense, Layout::kTransposed, Layout::kMisaligned}) {
    bool repeats = false;
    for (const Op op : {Op::kFingerprint, Op::kWrite, Op::kAdd, Op::kSet, Op::kAdd, Op::kRead})
      scenario.Add({.op = op,
                    .extent = {600, 40},
                    .layout = layout,
                    .changed = 0.3,
                    .repeats_box = std::exchange(repeats, true)});
  }
  scenario.Check(*rig_);
}

TEST_P(ExecutorTest, TakesAnEmptyListAndTheLongest) {
  Scenario scenario(6);
  EXPECT_TRUE(scenario.Check(*rig_).empty());
  for (int64_t i = 0; i < list::kMaxSteps; ++i)
    scenario.Add(
        {.op = kOps[i % std::size(kOps)], .extent = {1, 2, 1, 1, 1, 1, 2, 1 + i % 9}, .changed = 0.3});
  scenario.Check(*rig_);
}

}  // namespace
}  // namespace weightsync::executor
