#include "agent/update/piece_table.h"

#include "tests/agent/nodes.h"

namespace weightsync::update {
namespace {

class PieceTableTest : public NodesTest {
 protected:
  absl::StatusOr<PieceTable> Create() {
    return PieceTable::Create(plan_, {"the rank", model_.layout()}, node_.parts);
  }
  // Adds a part with those of the model's pieces.
  void Add(pb::EnginePlan::Part& part, const std::string& source, const std::vector<uint32_t>& pieces) const {
    plan::PiecePacker packer;
    for (const uint32_t index : pieces) {
      packer.Add(model_.list()[index]);
      part.add_shards(index);
    }
    part.set_source(source);
    part.set_pieces(packer.Take());
  }

  pb::EnginePlan plan_;
};

TEST_F(PieceTableTest, NumbersPiecesThroughItsListsAndFollowsOnlyOtherNodes) {
  Add(*plan_.add_parts(), "trainer", {1, 0, 1});
  Add(*plan_.add_parts(), node_.parts.peers.self(), {2});
  Add(*plan_.add_twins(), "trainer", {3});
  plan_.add_frozen_shards(2);
  const PieceTable table = Create().value();
  ASSERT_TRUE(table.size() == 4 && table.size_with_twins() == 5);
  EXPECT_EQ(table.elements(), 4 * 4096);
  uint32_t number = 0;
  for (const uint32_t index : {1, 0, 1, 2, 3})
    EXPECT_EQ(table.RequestFor(number++).id(), model_.list().id(index));
  EXPECT_TRUE(table.tied(0) && !table.tied(1) && table.tied(2));
  EXPECT_TRUE(table.frozen(3) && !table.frozen(2));
  EXPECT_EQ(table.NameOf(3), "w1002[0:4096]");
  EXPECT_TRUE(table.interest()->lists.size() == 1 && table.interest()->twins.size() == 1);
}

TEST_F(PieceTableTest, ASecondRankPaysOnlyForWhatIsItsOwn) {
  plan_ = model_.engine_plan();
  const PieceTable first = Create().value();
  const int64_t held = node_.ledger.Held("sync", Tag::kPlan);
  const PieceTable second = Create().value();
  EXPECT_LT(node_.ledger.Held("sync", Tag::kPlan) - held, held / 2);
  node_.ledger.SetLimit("sync", held);
  EXPECT_TRUE(Says(Create().status(), "the plan of the rank needs"));
}

TEST_F(PieceTableTest, RefusesAPlanThatDoesNotFitTheRank) {
  std::vector<pb::EnginePlan> plans(4, model_.engine_plan());
  plans[0].mutable_parts(0)->set_shards(0, 4);
  plans[1].mutable_parts(0)->add_shards(0);
  plans[2].mutable_parts(0)->set_pieces(TestModel(4, 4097).list().Pack());
  plans[3].add_parts();
  for (const pb::EnginePlan& plan : plans) {
    plan_ = plan;
    EXPECT_TRUE(Says(Create().status(), "does not fit its shards"));
  }
}

}  // namespace
}  // namespace weightsync::update
