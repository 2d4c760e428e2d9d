#include "agent/plan/quantized.h"

#include <gmock/gmock.h>

#include <cstring>
#include <random>

#include "agent/plan/maxima.h"
#include "agent/plan/messages.h"
#include "tests/agent/layouts.h"

namespace weightsync::plan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const Dtype kPacked = {"int32", 4};
const Dtype kScale = {"float32", 4};

void AddOutput(pb::Format& format, const std::string& suffix, const Dtype& dtype, int rows, int columns) {
  pb::Format::Output& output = *format.add_outputs();
  output.set_suffix(suffix);
  output.set_dtype(dtype.name);
  output.set_width(dtype.width);
  output.set_rows(rows);
  output.set_columns(columns);
}

// Eight codes to a word, and a scale for each block of 4 by 16.
pb::Format PackedFormat(const std::string& recipe = "a") {
  pb::Format format;
  format.set_name("a packed format");
  format.set_recipe(recipe);
  format.set_column_multiple(8);
  AddOutput(format, "_packed", kPacked, 1, 8);
  AddOutput(format, "_scale", kScale, 4, 16);
  return format;
}

std::vector<TestShard> Packed(const std::string& name, int64_t rows, int64_t columns) {
  return {{.name = name + "_packed", .shape = {rows, (columns + 7) / 8}, .dtype = kPacked},
          {.name = name + "_scale", .shape = {(rows + 3) / 4, (columns + 15) / 16}, .dtype = kScale}};
}

Layouts Engine(const std::vector<TestShard>& shards, const pb::Format& format, bool loader = false) {
  pb::Layout message = LayoutMessage(shards);
  *message.add_formats() = format;
  message.set_loader(loader);
  message.set_loader_dtype(loader ? "bfloat16" : "");
  return {std::make_shared<Layout>(ParseLayout(message).value())};
}

std::string Refusal(const std::vector<TestShard>& trainer, const Layouts& engine,
                    const std::vector<std::string>& exclude = {}) {
  const Layouts layouts = LayoutsOf({trainer});
  const TrainerPlan plan = PlanTrainer(layouts, exclude).value();
  return std::string(PlanReplica(plan, engine).status().message());
}

void CutAtRandom(const Box& box, int depth, std::mt19937& random, std::vector<Box>& boxes) {
  const size_t axis = random() % 2;
  if (depth == 0 || box.extent[axis] == 1) return boxes.push_back(box);
  Box low = box;
  Box high = box;
  low.extent[axis] = 1 + static_cast<int64_t>(random()) % (box.extent[axis] - 1);
  high.offset[axis] += low.extent[axis];
  high.extent[axis] -= low.extent[axis];
  CutAtRandom(low, depth - 1, random, boxes);
  CutAtRandom(high, depth - 1, random, boxes);
}

TEST(Quantized, EachElementIsMadeOnceByTheRankWithItsFirstFloat) {
  const Dims shape = {10, 40};
  const pb::Format format = PackedFormat();
  for (uint32_t seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    std::vector<Box> boxes;
    CutAtRandom(Box::Whole(shape), 4, random, boxes);
    std::vector<std::vector<TestShard>> ranks(3);
    for (const Box& box : boxes) ranks[random() % 3].push_back({"w", shape, box});
    const Layouts layouts = LayoutsOf(ranks);
    const TrainerPlan trainer = PlanTrainer(layouts, {}).value();
    const ReplicaPlan replica = PlanReplica(trainer, Engine(Packed("w", 10, 40), format)).value();

    std::set<std::pair<uint32_t, Dims>> made;
    const std::vector<pb::SourcePlan> sources = PlanSources(trainer, layouts, {&replica});
    for (size_t rank = 0; rank < sources.size(); ++rank) {
      const pb::SourcePlan& source = sources[rank];
      EXPECT_LE(source.ByteSizeLong(), replica.load.bytes(rank));
      std::set<uint32_t> numbers;
      for (const pb::Quantizing::Part& part : source.quantizing().parts()) {
        ASSERT_TRUE(ranks[rank].at(part.shard()).box.Contains(FromProto(part)));
        for (const pb::Quantizing::Output& output : part.outputs()) {
          const Box box = FromProto(output);
          EXPECT_EQ(FromProto(source.quantized().shards(static_cast<int>(numbers.size()))), box);
          numbers.insert(ranks[rank].size() + numbers.size());
          const pb::Format::Output& kind = format.outputs(static_cast<int>(output.output()));
          for (int64_t i = 0; i < box.elements(); ++i) {
            const Dims at = box.IndexOf(i);
            EXPECT_TRUE(made.emplace(output.output(), at).second);
            const Dims first = {at[0] * kind.rows(), at[1] * kind.columns()};
            EXPECT_TRUE(FromProto(part).Contains({first, {1, 1}}));
            // Only a column of its own may need floats from beyond the part.
            EXPECT_TRUE(output.output() == 1 || box.extent[1] == 1 ||
                        FromProto(part).Contains({first, {1, 8}}));
          }
        }
      }
      EXPECT_EQ(std::set(source.shards().begin(), source.shards().end()), numbers);
    }
    EXPECT_EQ(made.size(), 10 * 5 + 3 * 3) << seed;
  }
}

TEST(Quantized, ReplicasShareTheBlocksOfAFormatAndOfNoOther) {
  const Layouts layouts = LayoutsOf({{{"w", {8, 32}}}});
  const TrainerPlan trainer = PlanTrainer(layouts, {}).value();
  const auto plan = [&](const std::string& recipe) {
    return PlanReplica(trainer, Engine(Packed("w", 8, 32), PackedFormat(recipe))).value();
  };
  const ReplicaPlan a = plan("a");
  const ReplicaPlan again = plan("a");
  const ReplicaPlan b = plan("b");
  const ReplicaPlan floats = PlanReplica(trainer, layouts).value();
  EXPECT_EQ(PlanSources(trainer, layouts, {&a, &again})[0].shards_size(), 2);
  const pb::SourcePlan all = PlanSources(trainer, layouts, {&a, &floats, &b})[0];
  EXPECT_THAT(all.shards(), testing::UnorderedElementsAre(0, 1, 2, 3, 4));
  EXPECT_EQ(all.quantizing().formats_size(), 2);
}

TEST(Quantized, WhatTheTrainerHoldsQuantisedPassesThrough) {
  const Layouts layouts = LayoutsOf({Packed("w", 8, 32)});
  const TrainerPlan trainer = PlanTrainer(layouts, {}).value();
  const ReplicaPlan replica = PlanReplica(trainer, Engine(Packed("w", 8, 32), PackedFormat())).value();
  EXPECT_TRUE(replica.counterparts.quantized().empty());
  EXPECT_EQ(replica.ranks[0].size(), 2);
}

TEST(Quantized, ALoaderGetsTheTargetsQuantisedAndTheirScalesUncast) {
  const Layouts layouts = LayoutsOf({{{"head", {8, 32}}, {"norm", {32}}, {"w", {8, 32}}}});
  const TrainerPlan trainer = PlanTrainer(layouts, {}).value();
  pb::Format format = PackedFormat();
  format.add_ignored("he.*");
  const ReplicaPlan replica = PlanReplica(trainer, Engine({}, format, /*loader=*/true)).value();
  std::vector<std::string> given;
  for (const Shard& shard : replica.loader.tensors.shards)
    given.push_back(shard.name + " " + shard.dtype.name);
  EXPECT_THAT(given, ElementsAre("head bfloat16", "norm bfloat16", "w_packed int32", "w_scale float32"));

  format.add_ignored("(?!w)");
  EXPECT_THAT(PlanReplica(trainer, Engine({}, format, true)).status().message(), HasSubstr("RE2"));
}

TEST(Quantized, ScalesAreExcludedWithTheirWeightAndNeverAlone) {
  const Layouts layouts = LayoutsOf({{{"v", {8, 32}}, {"w", {8, 32}}}});
  std::vector<TestShard> held = Packed("w", 8, 32);
  held.push_back({"v", {8, 32}});
  for (const auto& [glob, written] : {std::pair("w", 1), {"w_scale", 3}}) {
    const TrainerPlan trainer = PlanTrainer(layouts, {glob}).value();
    EXPECT_EQ(PlanReplica(trainer, Engine(held, PackedFormat())).value().ranks[0].size(), written) << glob;
  }
}

TEST(Quantized, WhatCannotBeMadeIsRefusedByName) {
  const pb::Format format = PackedFormat();
  EXPECT_THAT(Refusal({{"w", {8, 36}}}, Engine(Packed("w", 8, 36), format)),
              HasSubstr("wants w in a packed format, which cannot hold its shape"));
  EXPECT_THAT(Refusal({{"w", {8, 32}}}, Engine({Packed("w", 8, 32)[0]}, format)),
              HasSubstr("no place for the trainer's w_scale"));
  EXPECT_THAT(Refusal({{"w", {8, 64}}}, Engine(Packed("w", 8, 32), format)),
              HasSubstr("gives w_packed the shape"));
  const std::vector<TestShard> learnt = {{"w", {8, 32}}, Packed("w", 8, 32)[1]};
  EXPECT_THAT(Refusal(learnt, Engine(Packed("w", 8, 32), format)), HasSubstr("a tensor of that name too"));
  EXPECT_EQ(Refusal(learnt, Engine(Packed("w", 8, 32), format), {"w_scale"}), "");
}

TEST(Quantized, AMalformedFormatIsRefused) {
  const std::function<void(pb::Format&)> faults[] = {
      [](pb::Format& format) { format.clear_outputs(); },
      [](pb::Format& format) { format.mutable_outputs(0)->set_columns(0); },
      [](pb::Format& format) { format.mutable_outputs(1)->set_rows(-1); },
      [](pb::Format& format) { format.mutable_outputs(1)->set_width(3); },
      [](pb::Format& format) { format.mutable_outputs(1)->set_suffix("_packed"); },
      [](pb::Format& format) { format.mutable_outputs(1)->add_shape(0); },
      [](pb::Format& format) { format.mutable_outputs(0)->set_tail(9); }};
  for (const auto& fault : faults) {
    pb::Format format = PackedFormat();
    fault(format);
    EXPECT_FALSE(Format::Parse(format).ok()) << format.DebugString();
  }
}

void AddRun(pb::Maxima& maxima, uint64_t key, uint32_t start, const std::vector<uint32_t>& values) {
  maxima.add_keys(key);
  maxima.add_starts(start);
  maxima.add_counts(values.size());
  maxima.mutable_values()->append(reinterpret_cast<const char*>(values.data()), 4 * values.size());
}

std::vector<uint32_t> ValuesOf(const pb::Maxima& maxima) {
  std::vector<uint32_t> values(maxima.values().size() / 4);
  std::memcpy(values.data(), maxima.values().data(), maxima.values().size());
  return values;
}

TEST(Maxima, EachRankGetsItsOwnRunsBackWithTheLargest) {
  pb::Maxima first;
  pb::Maxima second;
  AddRun(first, 1, 0, {5, 1, 0x80000000});
  AddRun(first, 2, 1, {9});
  AddRun(first, 1, UINT32_MAX, {1, 2});
  AddRun(second, 1, 1, {4, 4, 4});
  AddRun(second, 1, 3, {6});
  const std::vector<pb::Maxima> answers = ExchangeMaxima({&first, &second}).value();
  EXPECT_THAT(ValuesOf(answers[0]), ElementsAre(5, 4, 0x80000000, 9, 1, 2));
  EXPECT_THAT(ValuesOf(answers[1]), ElementsAre(4, 0x80000000, 6, 6));

  second.set_counts(1, 2);
  EXPECT_THAT(ExchangeMaxima({&first, &second}).status().message(), HasSubstr("rank 1 gave malformed"));
}

}  // namespace
}  // namespace weightsync::plan
