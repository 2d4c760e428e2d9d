#include "agent/kernels/edits.h"

#include <gtest/gtest.h>

#include "tests/agent/kernels/reference.h"
#include "tests/agent/kernels/test_tensor.h"

namespace weightsync::kernels {
namespace {

TEST(Edits, GiveEveryPartItsChangesAndItsNewFingerprint) {
  Random random(1);
  Edits edits;
  for (int trial = 0; trial < 400; ++trial) {
    Dims extent;
    Dims origin;
    Box part;
    for (int axis = 0; axis <= trial % 3; ++axis) {
      extent.push_back(1 + static_cast<int64_t>(random() % (axis == trial % 3 ? 150 : 6)));
      part.offset.push_back(static_cast<int64_t>(random() % extent.back()));
      part.extent.push_back(1 + static_cast<int64_t>(random() % (extent.back() - part.offset.back())));
      origin.push_back(static_cast<int64_t>(random() % 100'000));
    }
    if (trial % 7 == 0) part = Box::Whole(extent);
    TestTensor base(kWidths[trial % 4], extent, random);
    TestTensor now = base;
    Perturb(now.view(), base.const_view(), trial % 5 == 0 ? 0.01 : 0.3, random);
    const TestTensor original = base;
    const ConstView was = original.const_view().Sub(part);
    const ConstView is = now.const_view().Sub(part);

    ASSERT_TRUE(edits.Take(base.view(), reference::Diff(now.const_view(), base.const_view())));
    ASSERT_EQ(base.memory(), original.memory());
    const Edits::Selection all = edits.Apply(origin, trial);
    ASSERT_EQ(base.memory(), now.memory());
    ASSERT_EQ(reference::Fingerprint(original.const_view(), origin, trial) + all.rise,
              reference::Fingerprint(now.const_view(), origin, trial));
    for (size_t axis = 0; axis < origin.size(); ++axis) origin[axis] += part.offset[axis];
    for (const int salt : {trial, trial + 1, trial}) {
      const auto [changes, rise] = edits.Select(part, salt);
      ASSERT_TRUE(reference::SameChanges(changes, reference::Diff(is, was)));
      ASSERT_EQ(reference::Fingerprint(was, origin, salt) + rise, reference::Fingerprint(is, origin, salt));
    }
    ASSERT_TRUE(edits.all_change());
    CpuKernels().Patch(base.view(), all.changes, Direction::kBackward);
    ASSERT_EQ(base.memory(), original.memory());
  }
}

TEST(Edits, RefuseAListThatIsNotOfChangesToTheBlock) {
  const auto takes = [](std::vector<uint32_t> positions, std::vector<uint16_t> values) {
    std::vector<uint16_t> block = {1, 2, 3, 4};
    Edits edits;
    const bool taken = edits.Take(View::Dense(reinterpret_cast<std::byte*>(block.data()), 2, {4}),
                                  reinterpret_cast<const std::byte*>(positions.data()),
                                  reinterpret_cast<const std::byte*>(values.data()), std::ssize(positions));
    edits.Apply({0}, 0);
    return taken && edits.all_change();
  };
  EXPECT_TRUE(takes({0, 3}, {9, 9}));
  EXPECT_FALSE(takes({0, 4}, {9, 9}));
  EXPECT_FALSE(takes({3, 0}, {9, 9}));
  EXPECT_FALSE(takes({1, 1}, {9, 9}));
  EXPECT_FALSE(takes({0, 3}, {9, 4}));
}

}  // namespace
}  // namespace weightsync::kernels
