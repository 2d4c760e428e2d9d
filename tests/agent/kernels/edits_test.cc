#include "agent/kernels/edits.h"

#include <gtest/gtest.h>

#include "tests/agent/kernels/reference.h"
#include "tests/agent/kernels/test_tensor.h"

namespace weightsync {
namespace {

TEST(Edits, GiveEveryPartItsChangesAndItsNewFingerprint) {
  Random random(1);
  Edits edits;
  Changes selected;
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
    const uint64_t rise = edits.Select(part, origin, trial, selected);
    ASSERT_TRUE(reference::SameChanges(selected, reference::Diff(is, was)));
    ASSERT_EQ(reference::Fingerprint(was, origin, trial) + rise, reference::Fingerprint(is, origin, trial));
    ASSERT_TRUE(edits.all_change());
    ASSERT_EQ(base.memory(), original.memory());
    edits.Apply();
    ASSERT_EQ(base.memory(), now.memory());
  }
}

TEST(Edits, RefuseAListThatIsNotOfChangesToTheBlock) {
  const auto takes = [](std::vector<uint32_t> positions, std::vector<uint16_t> values) {
    std::vector<uint16_t> block = {1, 2, 3, 4};
    Edits edits;
    Changes changes;
    const bool taken = edits.Take(View::Dense(reinterpret_cast<std::byte*>(block.data()), 2, {4}),
                                  reinterpret_cast<const std::byte*>(positions.data()),
                                  reinterpret_cast<const std::byte*>(values.data()), std::ssize(positions));
    edits.Select(Box::Whole({4}), {0}, 0, changes);
    return taken && edits.all_change();
  };
  EXPECT_TRUE(takes({0, 3}, {9, 9}));
  EXPECT_FALSE(takes({0, 4}, {9, 9}));
  EXPECT_FALSE(takes({3, 0}, {9, 9}));
  EXPECT_FALSE(takes({1, 1}, {9, 9}));
  EXPECT_FALSE(takes({0, 3}, {9, 4}));
}

}  // namespace
}  // namespace weightsync
