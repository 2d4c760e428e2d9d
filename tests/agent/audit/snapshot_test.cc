#include "agent/audit/snapshot.h"

#include "tests/agent/engine.h"

namespace weightsync::audit {
namespace {

class SnapshotTest : public EngineTest {
 protected:
  absl::StatusOr<std::shared_ptr<const Snapshot>> Take() {
    return Snapshot::Take(node_.account, Tag::kOffload, "the snapshot", List(), rank_.memory.pump, wait_);
  }
};

TEST_F(SnapshotTest, EachCopyGoesBackToItsNameWhereverThatNowLies) {
  const auto snapshot = Take().value();
  Inventory moved = List();
  std::swap(moved.subjects[0].number, moved.subjects[1].number);
  moved.subjects[2].names[0].name = "another";
  for (uint32_t i = 0; i < 4; ++i) rank_.Set(i, model_.At(i, 9));
  ASSERT_OK(Snapshot::Write(snapshot->Locate(moved), rank_.memory.pump, wait_));
  EXPECT_TRUE(rank_.values ==
              std::vector({model_.At(1, 0), model_.At(0, 0), model_.At(2, 9), model_.At(3, 0)}));
}

TEST_F(SnapshotTest, ItIsInTheLedgerWhileItLastsAndRefusedByNameWithNoRoom) {
  auto snapshot = Take().value();
  EXPECT_GE(node_.ledger.Held("sync", Tag::kOffload), model_.list().bytes());
  snapshot = nullptr;
  EXPECT_EQ(node_.ledger.Held("sync", Tag::kOffload), 0);
  node_.ledger.SetLimit("sync", 1);
  EXPECT_TRUE(Says(Take().status(), "the snapshot needs"));
}

}  // namespace
}  // namespace weightsync::audit
