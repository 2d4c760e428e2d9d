#include "agent/window/batch.h"

#include "agent/kernels/elements.h"
#include "agent/plan/piece.h"
#include "tests/agent/device/support.h"

namespace weightsync::window {
namespace {

using list::Op;
using testing::HasSubstr;

Step StepOf(Op op, int64_t bytes, int64_t count = 0) {
  return {.op = op, .region = {0, {{0}, {bytes}}, {.name = "uint8", .width = 1}}, .count = count};
}

// How many such steps a batch takes.
int Capacity(const Step& step, const Batch::Room& room) {
  Batch batch;
  for (Step next = step; batch.TryAdd(next, room);) next = step;
  return static_cast<int>(batch.steps().size());
}

class BatchTest : public testing::Test {
 protected:
  // As a rank would answer a batch of that one step.
  absl::Status Answer(Step step, const std::optional<list::Result>& result) {
    Batch batch;
    EXPECT_TRUE(batch.TryAdd(step, room_));
    EXPECT_EQ(batch.Prepare(0, *window_, nullptr), absl::OkStatus());
    if (result)
      kernels::StoreElement(*result,
                            window_->Slot(0) + batch.list_offset() + list::Aligned(batch.list_bytes()));
    return batch.Collect(0, *window_, nullptr, "the rank");
  }

  memory::Ledger ledger_{256 * kMiB};
  const std::unique_ptr<Window> window_ = CreateHostWindow({ledger_, "sync"}, "rank", 2).value();
  const Batch::Room room_{window_->slot_bytes(), 0, false};
};

TEST_F(BatchTest, TakesWhatFitsItsSlotAndItsExecutor) {
  EXPECT_EQ(Capacity(StepOf(Op::kRead, kBlockBytes), room_), 2);
  EXPECT_EQ(Capacity(StepOf(Op::kFingerprint, kBlockBytes), room_), 16);
  // The client's tests that fail a publish half-way are sized for this.
  const memory::SharedArena store{.file = Descriptor(-1)};
  Step diff = StepOf(Op::kDiff, kBlockBytes);
  diff.arena = &store;
  EXPECT_EQ(Capacity(diff, room_), 16);
  EXPECT_EQ(Capacity(StepOf(Op::kFingerprint, kBlockBytes), {room_.host_bytes, 0, true}), 256);
  EXPECT_EQ(Capacity(StepOf(Op::kFingerprint, 1), room_), list::kMaxSteps);
  EXPECT_EQ(Capacity(StepOf(Op::kAdd, kBlockBytes, Batch::MostChanges(room_.host_bytes, 1)), room_), 1);
}

TEST_F(BatchTest, AnEarlierAnswerDoesNotStandForARankThatDidNothing) {
  EXPECT_EQ(Answer(StepOf(Op::kFingerprint, 8), list::Result{7, 0, list::kAllFinite, 1}), absl::OkStatus());
  EXPECT_THAT(ErrorOf(Answer(StepOf(Op::kFingerprint, 8), std::nullopt)), HasSubstr("did not carry out"));
}

TEST_F(BatchTest, AResultThatLiesOutsideItsStepIsRefused) {
  EXPECT_THAT(ErrorOf(Answer(StepOf(Op::kMarked, 8, 4), list::Result{0, 9, list::kAllFinite, 1})),
              HasSubstr("outside its step"));
  EXPECT_THAT(ErrorOf(Answer(StepOf(Op::kFingerprint, 8), list::Result{0, 0, 8, 1})),
              HasSubstr("outside its step"));
}

TEST_F(BatchTest, ChangesThatHadNoRoomAreCountedAndNotListed) {
  for (const uint32_t count : {4, 5}) {
    Step step = StepOf(Op::kMarked, 8, 4);
    Contents seen;
    step.use = [&](const Contents& contents) { return seen = contents, absl::OkStatus(); };
    ASSERT_EQ(Answer(step, list::Result{0, count, list::kAllFinite, 1}), absl::OkStatus());
    EXPECT_EQ(seen.count, count);
    EXPECT_EQ(seen.positions != nullptr, count == 4);
  }
}

}  // namespace
}  // namespace weightsync::window
