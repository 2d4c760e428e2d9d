#include <gmock/gmock.h>

#include <map>

#include "agent/plan/replica_plan.h"
#include "tests/agent/layouts.h"

namespace weightsync::plan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

constexpr Spellings kSecond = 2;

// One rank's layout, which a test adds relations to.
class Side {
 public:
  explicit Side(const std::vector<TestShard>& shards) : message_(LayoutMessage(shards)) {}

  Side& Alias(int shard, const std::string& name) {
    pb::Shard::Alias& alias = *message_.mutable_shards(shard)->add_aliases();
    alias.set_name(name);
    alias.set_spellings(kSecond);
    return *this;
  }
  // The last shard is all the others, as the second spelling has them.
  Side& Fused() {
    for (pb::Shard& shard : *message_.mutable_shards()) {
      shard.set_family(1);
      shard.set_absent(kSecond);
    }
    message_.mutable_shards()->rbegin()->set_absent(~kSecond);
    return *this;
  }
  Side& Within(int shard, uint32_t outer, uint64_t placement) {
    pb::Shard::Within& within = *message_.mutable_shards(shard)->mutable_within();
    within.set_shard(outer);
    within.set_placement(placement);
    return *this;
  }
  Side& With(int shard, pb::Shard::Trait trait) {
    message_.mutable_shards(shard)->set_traits(trait);
    return *this;
  }

  const pb::Layout& message() const { return message_; }
  Layouts layouts() const { return {std::make_shared<Layout>(ParseLayout(message_).value())}; }

 private:
  pb::Layout message_;
};

// By the engine's name, the trainer's.
absl::StatusOr<std::map<std::string, std::string>> Sources(const Side& trainer_side, const Side& engine,
                                                           const std::vector<std::string>& exclude = {}) {
  const Layouts layouts = trainer_side.layouts();
  const TrainerPlan trainer = PlanTrainer(layouts, exclude).value();
  const absl::StatusOr<ReplicaPlan> replica = PlanReplica(trainer, engine.layouts());
  if (!replica.ok()) return replica.status();
  std::map<std::string, std::string> sources;
  for (const ReplicaPlan::Target& target : replica->ranks[0])
    sources[target.box.shard->name] = target.box.tensor->name;
  return sources;
}

TEST(Counterparts, OneSpellingServesTheWholeReplica) {
  const Side trainer = Side({{"a", {4}}, {"b", {4}}}).Alias(0, "b").Alias(1, "c");
  EXPECT_THAT(Sources(trainer, Side({{"b", {4}}, {"c", {4}}})).value(),
              ElementsAre(Pair("b", "a"), Pair("c", "b")));
  EXPECT_THAT(Sources(trainer, Side({{"a", {4}}, {"c", {4}}})).status().message(), HasSubstr("needs c"));
}

TEST(Counterparts, OwnNamesWinWhereOthersFitAsWell) {
  const Side trainer = Side({{"a", {4}}, {"b", {4}}}).Alias(0, "b").Alias(1, "a");
  EXPECT_THAT(Sources(trainer, Side({{"a", {4}}, {"b", {4}}})).value(),
              ElementsAre(Pair("a", "a"), Pair("b", "b")));
}

TEST(Counterparts, BothSidesMayLeaveTheirOwnSpelling) {
  EXPECT_THAT(Sources(Side({{"a", {4}}}).Alias(0, "x"), Side({{"b", {4}}}).Alias(0, "x")).value(),
              ElementsAre(Pair("b", "a")));
}

TEST(Counterparts, AnAlternateIsUsedOnlyWhereTheOwnCutDoesNotFit) {
  const Side both = Side({{"gate", {4}}, {"up", {4}}, {"gate_up", {8}}}).Fused();
  const Side fused({{"gate_up", {8}}});
  EXPECT_THAT(Sources(both, both).value(), ElementsAre(Pair("gate", "gate"), Pair("up", "up")));
  EXPECT_THAT(Sources(both, fused).value(), ElementsAre(Pair("gate_up", "gate_up")));
  EXPECT_THAT(Sources(fused, both).value(), ElementsAre(Pair("gate_up", "gate_up")));
  EXPECT_THAT(Sources(both, fused, {"up"}).status().message(), HasSubstr("covers only a part"));
}

TEST(Counterparts, RanksShareAnAlternateThoughTheirLaterSpellingsDiffer) {
  Layouts layouts;
  for (const int64_t rank : {0, 1}) {
    pb::Layout half = Side({{"gate", {4}}, {"up", {4}}, {"gate_up", {8}}}).Fused().message();
    pb::Shard& fused = *half.mutable_shards(2);
    fused.set_offset(0, 4 * rank);
    fused.set_extent(0, 4);
    if (rank == 1) fused.set_absent(fused.absent() & ~(kSecond << 1));
    layouts.push_back(std::make_shared<Layout>(ParseLayout(half).value()));
  }
  const TrainerPlan trainer = PlanTrainer(layouts, {}).value();
  EXPECT_EQ(PlanReplica(trainer, Side({{"gate_up", {8}}}).layouts()).status(), absl::OkStatus());
}

TEST(Counterparts, AViewIsNeverWrittenAndMustLieAlike) {
  const auto side = [](uint64_t placement) { return Side({{"w", {8}}, {"v", {4}}}).Within(1, 0, placement); };
  EXPECT_THAT(Sources(side(1), side(1)).value(), ElementsAre(Pair("w", "w")));
  EXPECT_THAT(Sources(Side({{"w", {8}}}), side(1)).value(), ElementsAre(Pair("w", "w")));
  EXPECT_THAT(Sources(side(3), side(1)).status().message(), HasSubstr("holds v inside the memory of w"));
}

TEST(Counterparts, AViewOfWhatIsNotSyncedNeedsAPlaceOfItsOwn) {
  const Side flat = Side({{"w", {8}}, {"v", {4}}, {"x", {4}}}).Within(1, 0, 1);
  EXPECT_THAT(Sources(flat, Side({{"x", {4}}}), {"w"}).status().message(),
              HasSubstr("no place for the trainer's v"));
  EXPECT_THAT(Sources(Side({{"v", {4}}, {"x", {4}}}), flat).status().message(),
              HasSubstr("as w is not synced, leave that out of the target"));
}

TEST(Counterparts, OptionalAndIgnoredNamesNeedNoCounterpart) {
  const Side one({{"w", {4}}});
  const Side two({{"w", {4}}, {"x", {4}}});
  const Side optional = Side(two).With(1, pb::Shard::OPTIONAL);
  EXPECT_THAT(Sources(optional, one).value(), ElementsAre(Pair("w", "w")));
  EXPECT_THAT(Sources(one, optional).value(), ElementsAre(Pair("w", "w")));
  EXPECT_THAT(Sources(two, optional).value(), ElementsAre(Pair("w", "w"), Pair("x", "x")));
  EXPECT_THAT(Sources(two, Side(two).With(1, pb::Shard::IGNORED)).value(), ElementsAre(Pair("w", "w")));
}

TEST(Counterparts, AMissingTowerIsNamedByAGlob) {
  const Side engine({{"model.text.w", {4}}, {"model.visual.a", {4}}, {"model.visual.b", {4}}});
  EXPECT_THAT(Sources(Side({{"model.text.w", {4}}}), engine).status().message(),
              HasSubstr("add model.visual.* to spec.transfer.exclude"));
}

TEST(Counterparts, NoGlobIsOfferedForWhatMayOnlyHaveOtherNames) {
  const Side engine({{"w", {4}}, {"experts.0", {4}}, {"experts.1", {4}}});
  EXPECT_THAT(Sources(Side({{"w", {4}}, {"experts.all", {8}}}), engine).status().message(),
              testing::AllOf(HasSubstr("also has no place for the trainer's experts.all"),
                             testing::Not(HasSubstr("*"))));
}

TEST(Counterparts, RelationsThatCannotHoldAreRefused) {
  EXPECT_THAT(ParseLayout(Side({{"v", {4}}}).Within(0, 1, 1).message()).status().message(),
              HasSubstr("a shard that the rank does not have"));
  EXPECT_THAT(ParseLayout(Side({{"v", {4}}}).Alias(0, "").message()).status().message(),
              HasSubstr("name has 0 bytes"));
}

}  // namespace
}  // namespace weightsync::plan
