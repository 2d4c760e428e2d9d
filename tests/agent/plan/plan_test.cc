#include <gmock/gmock.h>

#include <numeric>
#include <random>
#include <set>

#include "agent/plan/cover.h"
#include "agent/plan/messages.h"
#include "agent/plan/piece_list.h"
#include "common/protocol.h"
#include "tests/agent/layouts.h"

namespace weightsync::plan {
namespace {

using Ranks = std::vector<std::vector<TestShard>>;
using testing::HasSubstr;

int64_t Pick(std::mt19937& random, int64_t least, int64_t most) {
  return std::uniform_int_distribution<int64_t>(least, most)(random);
}

PieceList Unpacked(const std::string& bytes) { return PieceList::Unpack(bytes).value(); }

// With two of the trainer's ranks on each node.
pb::CommitRecord CommitOf(size_t ranks) {
  pb::CommitRecord commit;
  for (size_t rank = 0; rank < ranks; ++rank) {
    if (rank % 2 == 0) commit.add_nodes(std::to_string(rank / 2));
    commit.add_node_of_rank(rank / 2);
  }
  return commit;
}

// The error of whichever side is refused.
absl::Status PlanBoth(const Ranks& trainer_ranks, const Ranks& engine_ranks) {
  const absl::StatusOr<TrainerPlan> trainer = PlanTrainer(LayoutsOf(trainer_ranks), {});
  return trainer.ok() ? PlanReplica(*trainer, LayoutsOf(engine_ranks)).status() : trainer.status();
}

// One rank for each of `count` equal slices.
Ranks Slices(const Dims& shape, size_t axis, int64_t count) {
  Ranks ranks;
  Box box = Box::Whole(shape);
  for (box.extent[axis] /= count; std::ssize(ranks) < count; box.offset[axis] += box.extent[axis])
    ranks.push_back({{"w", shape, box}});
  return ranks;
}

Ranks OnOneRank(const Ranks& ranks) {
  Ranks one(1);
  for (const auto& shards : ranks) one[0].insert(one[0].end(), shards.begin(), shards.end());
  return one;
}

// The row-major indices, in a tensor of `shape`, of the elements of `box`.
std::vector<int64_t> Indices(const Box& box, const Dims& shape) {
  std::vector<int64_t> indices = {0};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    std::vector<int64_t> next;
    for (int64_t outer : indices) {
      for (int64_t i = 0; i < box.extent[axis]; ++i)
        next.push_back(outer * shape[axis] + box.offset[axis] + i);
    }
    indices = std::move(next);
  }
  return indices;
}

Box RandomBox(std::mt19937& random, const Dims& shape) {
  Box box;
  for (int64_t length : shape) {
    box.offset.push_back(Pick(random, 0, length - 1));
    box.extent.push_back(Pick(random, 1, length - box.offset.back()));
  }
  return box;
}

// Cuts the tensor up, then adds duplicates, overlaps and empty shards.
Ranks RandomSharding(std::mt19937& random, const Dims& shape) {
  std::vector<Box> boxes = {Box::Whole(shape)};
  for (int64_t cuts = Pick(random, 0, 6); cuts > 0; --cuts) {
    Box& box = boxes[Pick(random, 0, std::ssize(boxes) - 1)];
    const int64_t axis = Pick(random, 0, std::ssize(shape) - 1);
    Box rest = box;
    box.extent[axis] = Pick(random, 0, box.extent[axis]);
    rest.offset[axis] += box.extent[axis];
    rest.extent[axis] -= box.extent[axis];
    boxes.push_back(rest);
  }
  for (int64_t extra = Pick(random, 0, 2); extra > 0; --extra)
    boxes.push_back(extra == 1 ? Box(boxes[0]) : RandomBox(random, shape));
  Ranks ranks(Pick(random, 1, 4));
  for (const Box& box : boxes) ranks[Pick(random, 0, std::ssize(ranks) - 1)].push_back({"w", shape, box});
  return ranks;
}

Dims RandomShape(std::mt19937& random) {
  Dims shape(Pick(random, 1, 4));
  for (int64_t& length : shape) length = Pick(random, 1, 7);
  return shape;
}

TEST(Plan, WritesEachEngineElementOnceFromARankThatHoldsIt) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Dims shape = seed % 100 == 0 ? Dims{3, 700, 400} : RandomShape(random);
    const Ranks trainer_ranks = RandomSharding(random, shape);
    const Ranks engine_ranks = RandomSharding(random, shape);
    const Layouts layouts = LayoutsOf(trainer_ranks);
    const TrainerPlan trainer = PlanTrainer(layouts, {}).value();
    const ReplicaPlan replica = PlanReplica(trainer, LayoutsOf(engine_ranks)).value();
    const pb::CommitRecord commit = CommitOf(trainer_ranks.size());

    std::map<uint64_t, std::string> published;  // With the node that has each.
    int64_t filled = 0;
    std::vector<pb::SourcePlan> sources = PlanSources(trainer, layouts, {&replica, &replica});
    for (size_t rank = 0; rank < sources.size(); ++rank) {
      pb::SourcePlan& source = sources[rank];
      source.clear_copies();  // The load does not count them.
      ASSERT_LE(source.ByteSizeLong(), replica.load.bytes(rank));
      const PieceList blocks = Unpacked(source.blocks());
      const PieceList pieces = Unpacked(source.pieces());
      uint32_t next = 0;
      for (int block = 0; block < source.shards_size(); ++block) {
        const Box box = blocks[block].box;
        filled += box.elements();
        ASSERT_LE(box.elements() * 2, kBlockBytes);
        ASSERT_TRUE(trainer_ranks[rank].at(source.shards(block)).box.Contains(box));
        for (const uint32_t end = next + source.piece_counts(block); next < end; ++next) {
          ASSERT_TRUE(box.Contains(pieces[next].box));
          ASSERT_TRUE(published.emplace(pieces.id(next), std::to_string(rank / 2)).second);
        }
      }
      ASSERT_EQ(next, pieces.size());
    }
    ASSERT_EQ(filled, Product(shape));

    for (size_t rank = 0; rank < engine_ranks.size(); ++rank) {
      std::vector<std::vector<int64_t>> written(engine_ranks[rank].size());
      int64_t count = 0;
      const pb::EnginePlan engine = PlanEngine(replica, rank, commit);
      for (const pb::EnginePlan::Part& part : engine.parts()) {
        const PieceList pieces = Unpacked(part.pieces());
        ASSERT_EQ(pieces.size(), part.shards_size());
        count += pieces.size();
        for (int i = 0; i < part.shards_size(); ++i) {
          ASSERT_EQ(published.at(pieces.id(i)), part.source());
          for (int64_t index : Indices(pieces[i].box, shape)) written.at(part.shards(i)).push_back(index);
        }
      }
      ASSERT_EQ(count, replica.pieces[rank]);
      for (size_t shard = 0; shard < written.size(); ++shard) {
        std::ranges::sort(written[shard]);
        ASSERT_TRUE(written[shard] == Indices(engine_ranks[rank][shard].box, shape));
      }
    }
  }
}

TEST(Cover, FindsAGapExactlyWhenThereIsOne) {
  int gaps = 0;
  for (int seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const Dims shape = RandomShape(random);
    std::vector<Box> boxes(Pick(random, 0, 12));
    std::set<int64_t> covered;
    for (Box& box : boxes) {
      box = RandomBox(random, shape);
      for (int64_t index : Indices(box, shape)) covered.insert(index);
    }
    std::vector<const Box*> pointers;
    pointers.reserve(boxes.size());
    for (const Box& box : boxes) pointers.push_back(&box);
    const std::optional<Box> gap = Surveyor().Run(shape, pointers).gap;
    ASSERT_EQ(gap.has_value(), std::ssize(covered) < Product(shape)) << seed;
    if (!gap) continue;
    ++gaps;
    for (int64_t index : Indices(*gap, shape)) ASSERT_FALSE(covered.contains(index)) << seed;
  }
  EXPECT_THAT(gaps, testing::AllOf(testing::Gt(20), testing::Lt(480)));
}

TEST(Cut, KeepsTheOrderAndTheLimitEvenWithinARow) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const Dims shape = RandomShape(random);
    const Box box = RandomBox(random, shape);
    const int64_t limit = Pick(random, 1, 20);
    std::vector<int64_t> joined;
    for (const Box& part : Cut(box, limit)) {
      ASSERT_LE(part.elements(), limit);
      for (int64_t index : Indices(part, shape)) joined.push_back(index);
    }
    ASSERT_EQ(joined, Indices(box, shape)) << seed;
  }
}

TEST(Grid, VisitsExactlyThePartsThatABoxTouches) {
  for (int seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const Dims shape = RandomShape(random);
    const Box box = RandomBox(random, shape);
    const Box other = RandomBox(random, shape);
    if (!Intersect(box, other)) continue;
    const Grid grid(box, Pick(random, 1, 20));
    std::vector<int64_t> touched;
    for (int64_t number = 0; number < grid.size(); ++number) {
      if (Intersect(grid.Part(number), other)) touched.push_back(number);
    }
    std::vector<int64_t> visited;
    grid.ForEachPart(other, [&](int64_t number) { visited.push_back(number); });
    ASSERT_EQ(visited, touched) << seed;
  }
}

TEST(Plan, ManySlicesOfAnyAxisAreOnePieceEach) {
  constexpr int64_t kCount = 1 << 14;
  for (const size_t axis : {0, 1}) {
    const Layouts layouts = LayoutsOf(OnOneRank(Slices({kCount, kCount}, axis, kCount)));
    const TrainerPlan trainer = PlanTrainer(layouts, {}).value();
    EXPECT_EQ(PlanReplica(trainer, layouts).value().pieces[0], kCount);
  }
}

TEST(Plan, RefusesShardsThatCrossTooOften) {
  const auto rows_and_columns = [](int64_t count) {
    return Ranks{OnOneRank(Slices({4096, 4096}, 0, count))[0], OnOneRank(Slices({4096, 4096}, 1, count))[0]};
  };
  EXPECT_TRUE(PlanBoth(rows_and_columns(256), rows_and_columns(256)).ok());
  const Ranks crossing = rows_and_columns(4096);
  const Ranks whole = {{{"w", {4096, 4096}}}};
  EXPECT_THAT(PlanBoth(crossing, whole).ToString(), HasSubstr("the trainer's shards of w cross one another"));
  EXPECT_THAT(PlanBoth(whole, crossing).ToString(), HasSubstr("has shards of w that cross one another"));
}

TEST(Plan, RefusesAReplicaOfTooManyPieces) {
  const Dims shape = {1024, kMaxRankPieces / 1024};
  const Ranks rows = Slices(shape, 0, shape[0]);
  const TrainerPlan trainer = PlanTrainer(LayoutsOf(rows), {}).value();
  Layouts ranks(kMaxReplicaPieces / kMaxRankPieces, LayoutsOf(OnOneRank(Slices(shape, 1, shape[1])))[0]);
  const std::vector<int64_t> pieces = PlanReplica(trainer, ranks).value().pieces;
  EXPECT_EQ(std::reduce(pieces.begin(), pieces.end()), kMaxReplicaPieces);
  ranks.push_back(LayoutsOf({{{"w", shape, {{0, 0}, {1, 1}}}}})[0]);
  EXPECT_THAT(PlanReplica(trainer, ranks).status().ToString(), HasSubstr("more than 268435456 pieces"));
}

TEST(Plan, RanksThatHoldTheSameTensorShareItsBlocks) {
  const TestShard whole{"w", {4096, 1024}};
  const Layouts layouts = LayoutsOf({{whole}, {whole}});
  const TrainerPlan trainer = PlanTrainer(layouts, {}).value();
  for (const pb::SourcePlan& source : PlanSources(trainer, layouts, {}))
    EXPECT_EQ(Unpacked(source.blocks()).size(), 4);
}

TEST(Plan, ATiedTensorIsPublishedOnceAndWrittenOnceToEachPlace) {
  const Ranks tied = {{{"embed", {8}}, {.name = "head", .shape = {8}, .view = 0}}};
  const TrainerPlan trainer = PlanTrainer(LayoutsOf(tied), {}).value();
  const ReplicaPlan once = PlanReplica(trainer, LayoutsOf(tied)).value();
  const ReplicaPlan twice = PlanReplica(trainer, LayoutsOf({{{"embed", {8}}, {"head", {8}}}})).value();
  EXPECT_EQ(once.pieces[0], 1);
  EXPECT_EQ(twice.pieces[0], 2);
  const pb::SourcePlan source = PlanSources(trainer, LayoutsOf(tied), {&once, &twice})[0];
  EXPECT_EQ(Unpacked(source.blocks()).size(), 1);
  EXPECT_EQ(Unpacked(source.pieces()).size(), 1);
}

TEST(Plan, RefusesByName) {
  const TestShard a{"layers.0.weight", {4}};
  const TestShard low{a.name, {4}, {{0}, {2}}};
  const TestShard high{a.name, {4}, {{2}, {2}}};
  const std::tuple<Ranks, Ranks, const char*> cases[] = {
      {{{low}}, {{a}}, "no trainer rank holds layers.0.weight[2:4]"},
      {{{a}, {{a.name, {5}}}}, {{a}}, "the shape [4], and rank 1 gives it [5]"},
      {{{a}}, {{high}}, "has no place for layers.0.weight[0:2]"},
      {{{a}}, {{{a.name, {2}}}}, "the shape [2], and the trainer gives it [4]"},
      {{{a}}, {{{"model.layers.0.weight", {4}}}}, "Did you mean layers.0.weight?"},
      {{{a, {"b", {1}}}}, {{a}}, "has no place for the trainer's b"},
      {{{a}}, {{{a.name, {4}, a.box, {"float8_e4m3fn", 1}}}}, "lose its scales"},
      {{{a}}, {{{a.name, {4}, a.box, {"int16", 2}}}}, "in int16, and the trainer holds it in bfloat16"},
      {{{a}}, {{low, {a.name, {4}, high.box, a.dtype, 0}}}, "in the same memory"},
      {{{}}, {{a}}, "no tensor to sync"},
  };
  for (const auto& [trainer_ranks, engine_ranks, cause] : cases) {
    const absl::Status status = PlanBoth(trainer_ranks, engine_ranks);
    EXPECT_TRUE(absl::IsFailedPrecondition(status)) << cause;
    EXPECT_THAT(std::string(status.message()), HasSubstr(cause));
  }
}

}  // namespace
}  // namespace weightsync::plan
