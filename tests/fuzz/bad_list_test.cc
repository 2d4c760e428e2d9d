#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>

#include "tests/fuzz/list_rig.h"

namespace weightsync::fuzz {
namespace {

using list::Op;
using testing::HasSubstr;

constexpr uint32_t kHuge = ~uint32_t{0};
constexpr uint32_t kMatrixElements = 16 * 24;

class BadList : public testing::Test {
 protected:
  // A step that leaves a trace if the list is carried out as it is checked.
  std::string GoodStep() const { return rig_.Whole(Op::kWrite, ListRig::kOctets).Bytes(); }

  static void ExpectRefusal(ListRig& rig, const std::string& fault, const std::function<std::string()>& run) {
    const std::string before = rig.ShardBytes() + rig.MemoryBytes();
    EXPECT_THAT(run(), HasSubstr(fault));
    EXPECT_TRUE(rig.ShardBytes() + rig.MemoryBytes() == before) << fault;
  }

  void ExpectRefused(const std::string& fault, const std::string& steps,
                     const std::vector<uint32_t>& positions = {0, 1, 2}) {
    rig_.Load(ChangesAt(positions), steps);
    ExpectRefusal(rig_, fault, [&] { return rig_.Run(); });
  }

  // The step is accepted until it is spoilt, and so also after the refusal.
  void ExpectSpoilt(Op op, const std::string& fault, const std::function<void(ListedStep&)>& spoil) {
    const ListedStep good = MatrixStep(op);
    ListedStep bad = good;
    spoil(bad);
    ExpectRefused(fault, GoodStep() + bad.Bytes());
    rig_.Load(ChangesAt({0, 1, 2}), GoodStep() + good.Bytes());
    EXPECT_EQ(rig_.Run(), "") << fault;
  }

  ListedStep MatrixStep(Op op) const {
    ListedStep listed = rig_.Whole(op, ListRig::kMatrix);
    listed.step.count = 3;
    return listed;
  }

  ListRig rig_{/*writable=*/true};
};

TEST_F(BadList, TheGoodStepBeforeEachBadOneWouldWrite) {
  rig_.Load("", GoodStep());
  const std::string before = rig_.ShardBytes();
  EXPECT_EQ(rig_.Run(), "");
  EXPECT_TRUE(rig_.ShardBytes() != before);
}

TEST_F(BadList, BoxOutsideItsShard) {
  const std::string fault = "step 1 of the agent's list, for shard 0, points outside the shard.";
  for (const Op op : {Op::kRead, Op::kWrite, Op::kSet}) {
    ExpectSpoilt(op, fault, [](ListedStep& s) { s.axes[0].offset = 1; });
    ExpectSpoilt(op, fault, [](ListedStep& s) { s.axes[1].offset = kHuge; });
    ExpectSpoilt(op, fault, [](ListedStep& s) { ++s.axes[1].extent; });
    ExpectSpoilt(op, fault, [](ListedStep& s) { s.axes[1].extent = 0; });
  }
  ExpectRefused("points outside the shard", rig_.Whole(Op::kWrite, ListRig::kEmpty).Bytes());
  ExpectSpoilt(Op::kWrite, "another number of axes", [](ListedStep& s) { s.axes.resize(s.step.axes = 9); });
}

TEST_F(BadList, DataOutsideItsMemory) {
  const std::string fault = "points outside its memory";
  for (const Op op : {Op::kRead, Op::kDiff, Op::kWrite}) {
    ExpectSpoilt(op, fault,
                 [](ListedStep& s) { s.step.data = ListRig::kMemoryBytes - 2 * kMatrixElements + 1; });
    ExpectSpoilt(op, fault, [](ListedStep& s) { s.step.data = ~uint64_t{0}; });
    ExpectSpoilt(op, fault, [](ListedStep& s) { s.axes[0].stride = kHuge; });
    ExpectSpoilt(op, "rows with gaps", [](ListedStep& s) { s.axes[1].stride = 2; });
  }
}

TEST_F(BadList, PositionsThatDoNotRiseOrThatPassTheBox) {
  const std::vector<uint32_t> cases[] = {{0, 2, 1}, {0, 2, 2}, {0, 1, kMatrixElements}, {kHuge, 0, 1}};
  for (const Op op : {Op::kAdd, Op::kSet}) {
    for (const auto& positions : cases)
      ExpectRefused("positions that do not rise, or that lie outside", GoodStep() + MatrixStep(op).Bytes(),
                    positions);
  }
}

TEST_F(BadList, CountThatLies) {
  for (const Op op : {Op::kDiff, Op::kMarked, Op::kAdd}) {
    ExpectSpoilt(op, "more changes than it has elements", [](ListedStep& s) { s.step.count = kHuge; });
    ExpectSpoilt(op, "changes that lie outside the window", [](ListedStep& s) {
      s.step.count = kMatrixElements;
      s.step.changes = list::Aligned(ListRig::kMemoryBytes - 1024);
    });
    ExpectSpoilt(op, "changes that lie outside the window",
                 [](ListedStep& s) { s.step.changes = kHuge - 63; });
  }
  ExpectSpoilt(Op::kAdd, "positions that do not rise", [](ListedStep& s) { ++s.step.count; });
}

TEST_F(BadList, ReadThatCouldRewriteCheckedPositions) {
  ListedStep read = MatrixStep(Op::kRead);
  read.step.memory = list::kHostWindow;
  ExpectRefused("both patches and reads", read.Bytes() + MatrixStep(Op::kSet).Bytes());
}

TEST_F(BadList, WriteToWhatIsReadOnly) {
  ExpectSpoilt(Op::kRead, "memory that is read-only",
               [](ListedStep& s) { s.step.memory = ListRig::kReadOnlyArena; });
  ListRig trainer(/*writable=*/false);
  for (const Op op : {Op::kWrite, Op::kAdd, Op::kSet}) {
    trainer.Load(ChangesAt({0, 1, 2}), MatrixStep(op).Bytes());
    ExpectRefusal(trainer, "would write to the trainer's tensors", [&] { return trainer.Run(); });
  }
}

TEST_F(BadList, WriteToCodesOrCastOfThem) {
  for (const Op op : {Op::kWrite, Op::kAdd, Op::kSet})
    ExpectRefused("would write to codes", GoodStep() + rig_.Whole(op, ListRig::kCodes).Bytes());
  ListedStep read = rig_.Whole(Op::kRead, ListRig::kCodes);
  rig_.Load("", read.Bytes());
  EXPECT_EQ(rig_.Run(), "");
  read.step.type = list::Type::kBfloat16;
  read.step.width = 2;
  ExpectRefused("a cast that cannot be made", read.Bytes());
}

TEST_F(BadList, UnknownOpShardMemoryOrType) {
  ExpectSpoilt(Op::kWrite, "unknown op", [](ListedStep& s) { s.step.op = Op{7}; });
  ExpectSpoilt(Op::kWrite, "a shard that this rank does not have",
               [](ListedStep& s) { s.step.shard = ListRig::kShards; });
  ExpectSpoilt(Op::kWrite, "memory that this rank has not been given",
               [](ListedStep& s) { s.step.memory = list::kDeviceWindow; });
  ExpectSpoilt(Op::kRead, "a cast that cannot be made", [](ListedStep& s) { s.step.type = list::Type{5}; });
  ExpectSpoilt(Op::kWrite, "a cast that cannot be made",
               [](ListedStep& s) { s.step.type = list::Type::kFloat16; });
  ExpectSpoilt(Op::kWrite, "another width", [](ListedStep& s) { s.step.width = 4; });
  ExpectRefused("marks that this rank does not keep", rig_.Whole(Op::kMarked, ListRig::kOctets).Bytes());
  ExpectRefused("marks that this rank does not keep", rig_.Whole(Op::kMarked, ListRig::kArranged).Bytes());
}

TEST_F(BadList, CutShortAnywhereInAStep) {
  const std::string last = MatrixStep(Op::kWrite).Bytes();
  for (size_t kept = 1; kept < last.size(); ++kept)
    ExpectRefused("is cut short", GoodStep() + last.substr(0, kept));
}

TEST_F(BadList, NotInsideAWindow) {
  rig_.Load("", GoodStep());
  const auto expect_refused_at = [&](const std::string& fault, uint32_t memory, int64_t offset,
                                     int64_t bytes) {
    ExpectRefusal(rig_, fault, [&] { return rig_.RunAt(memory, offset, bytes); });
  };
  expect_refused_at("is not in a window", ListRig::kReadOnlyArena, 0, 64);
  expect_refused_at("is not in a window", kHuge, 0, 64);
  expect_refused_at("lies outside the window", list::kHostWindow, -64, 64);
  expect_refused_at("lies outside the window", list::kHostWindow, 0, -1);
  expect_refused_at("lies outside the window", list::kHostWindow, 0, ListRig::kMemoryBytes + 1);

  std::string full;
  while (std::ssize(full + GoodStep()) <= ListRig::kMemoryBytes - ListRig::kListAt) full += GoodStep();
  ExpectRefused("no room for its results", full);
}

}  // namespace
}  // namespace weightsync::fuzz
