// What the rest of the agent relies on a fingerprint for.

#include <gtest/gtest.h>

#include <algorithm>

#include "agent/kernels/kernels.h"
#include "agent/kernels/keys.h"
#include "tests/agent/kernels/reference.h"
#include "tests/agent/kernels/test_tensor.h"

namespace weightsync::kernels {
namespace {

// Disjoint boxes that cover what `from` holds and `hole` does not.
std::vector<Box> Subtract(const Box& from, const Box& hole) {
  const std::optional<Box> common = Intersect(from, hole);
  if (!common) return {from};
  std::vector<Box> rest;
  Box core = from;
  for (size_t axis = 0; axis < from.offset.size(); ++axis) {
    Box before = core;
    before.extent[axis] = common->offset[axis] - core.offset[axis];
    Box after = core;
    after.offset[axis] = common->offset[axis] + common->extent[axis];
    after.extent[axis] = core.offset[axis] + core.extent[axis] - after.offset[axis];
    if (before.extent[axis] > 0) rest.push_back(before);
    if (after.extent[axis] > 0) rest.push_back(after);
    core.offset[axis] = common->offset[axis];
    core.extent[axis] = common->extent[axis];
  }
  return rest;
}

constexpr uint64_t kSalt = 0x5eed;

uint64_t Fingerprint(const TestTensor& tensor) {
  const ConstView view = tensor.const_view();
  return CpuKernels().Fingerprint(view, Dims(view.extent.size(), 0), kSalt);
}

class FingerprintTest : public testing::TestWithParam<int> {
 protected:
  static constexpr int kSide = 18;

  // The fingerprint of `square_` with each element taken from the position that `source` names.
  template <typename Source>
  uint64_t Rearranged(Source source) {
    TestTensor moved = square_;
    for (int i = 0; i < kSide * kSide; ++i) {
      reference::Set(moved.view(), i, reference::Get(square_.const_view(), source(i / kSide, i % kSide)));
    }
    return Fingerprint(moved);
  }

  const int width_ = GetParam();
  Random random_{2};
  TestTensor square_{width_, {kSide, kSide}, random_};
  const uint64_t original_ = Fingerprint(square_);
};

TEST_P(FingerprintTest, AddsOverDisjointBoxes) {
  const Dims shape = {5, 9, 70};
  const TestTensor tensor(width_, shape, random_);
  for (int trial = 0; trial < 30; ++trial) {
    Box hole;
    for (const int64_t size : shape) {
      hole.offset.push_back(random_() % size);
      hole.extent.push_back(1 + random_() % (size - hole.offset.back()));
    }
    std::vector<Box> boxes = Subtract(Box::Whole(shape), hole);
    boxes.push_back(hole);
    uint64_t sum = 0;
    for (const Box& box : boxes)
      sum += CpuKernels().Fingerprint(tensor.const_view().Sub(box), box.offset, kSalt);
    EXPECT_EQ(sum, Fingerprint(tensor)) << ToString(hole);
  }
}

TEST_P(FingerprintTest, CatchesAChangeToAnyOneElement) {
  for (int i = 0; i < kSide * kSide; ++i) {
    const uint64_t bits = reference::Get(square_.const_view(), i);
    for (int bit = 0; bit <= 8 * width_; ++bit) {
      reference::Set(square_.view(), i, bits ^ (bit < 8 * width_ ? uint64_t{1} << bit : random_() | 1));
      ASSERT_NE(Fingerprint(square_), original_) << "element " << i << ", bit " << bit;
    }
    reference::Set(square_.view(), i, bits);
  }
}

TEST_P(FingerprintTest, CatchesSwappedRowsAndColumns) {
  for (int a = 0; a < kSide; ++a) {
    for (int b = 0; b < a; ++b) {
      const auto swap = [&](int i) { return i == a || i == b ? a + b - i : i; };
      EXPECT_NE(Rearranged([&](int row, int column) { return swap(row) * kSide + column; }), original_);
      EXPECT_NE(Rearranged([&](int row, int column) { return row * kSide + swap(column); }), original_);
    }
  }
}

TEST_P(FingerprintTest, CatchesATranspose) {
  EXPECT_NE(Rearranged([](int row, int column) { return column * kSide + row; }), original_);

  TestTensor cube(width_, {4, 4, 4}, random_);
  ConstView outer_axes_swapped = cube.const_view();
  std::swap(outer_axes_swapped.strides[0], outer_axes_swapped.strides[1]);
  EXPECT_NE(CpuKernels().Fingerprint(outer_axes_swapped, {0, 0, 0}, kSalt), Fingerprint(cube));
}

TEST_P(FingerprintTest, CatchesAnUnreadBoxEvenIfItHoldsZeros) {
  const Box box{{4, 2}, {6, 8}};
  for (int i = 0; i < box.elements(); ++i) reference::Set(square_.view().Sub(box), i, 0);
  EXPECT_NE(Fingerprint(square_), original_);
  EXPECT_NE(CpuKernels().Fingerprint(square_.const_view().Sub(box), box.offset, kSalt), 0);
}

TEST_P(FingerprintTest, DependsOnTheTensorAndThePlace) {
  EXPECT_NE(CpuKernels().Fingerprint(square_.const_view(), {0, 0}, kSalt + 1), original_);
  EXPECT_NE(CpuKernels().Fingerprint(square_.const_view(), {1, 0}, kSalt), original_);
  EXPECT_NE(CpuKernels().Fingerprint(square_.const_view(), {0, 1}, kSalt), original_);
}

INSTANTIATE_TEST_SUITE_P(Width, FingerprintTest, testing::ValuesIn(kWidths),
                         testing::PrintToStringParamName());

// Among this many random 32-bit odd numbers, about 60 pairs would be equal.
TEST(KeysTest, AreOddAndNeverRepeat) {
  const uint64_t seed = AxisSeed(kSalt, 1, 0);
  std::vector<uint64_t> columns, rows;
  for (uint32_t i = 0; i < 1 << 18; ++i) {
    for (const uint32_t index : {i, (1 << 18) + i * 8191}) {
      columns.push_back(ColumnKey(seed, index));
      rows.push_back(RowKey(seed, index));
    }
  }
  for (std::vector<uint64_t>* keys : {&columns, &rows}) {
    std::sort(keys->begin(), keys->end());
    EXPECT_TRUE(std::adjacent_find(keys->begin(), keys->end()) == keys->end());
    EXPECT_TRUE(std::all_of(keys->begin(), keys->end(), [](uint64_t key) { return key % 2 == 1; }));
  }
}

}  // namespace
}  // namespace weightsync::kernels
