#include "agent/coordinator/decide_publish.h"

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace weightsync::coordinator {
namespace {

using LastCommit = PublishFacts::LastCommit;

struct Row {
  const char* name;
  Spec spec;
  PublishFacts facts;
  const char* plan;  // In text format. Screening is SCREEN_NEW unless it says otherwise.
};

void ExpectPlans(const std::vector<Row>& rows) {
  for (const Row& row : rows) {
    pb::PublishPlan expected;
    expected.set_screening(pb::PublishPlan::SCREEN_NEW);
    ASSERT_TRUE(google::protobuf::TextFormat::MergeFromString(row.plan, &expected)) << row.name;
    EXPECT_EQ(DecidePublish(row.spec, row.facts).ShortDebugString(), expected.ShortDebugString()) << row.name;
  }
}

// A version that follows another in the same layout.
PublishFacts Next(std::vector<PublishFacts::Replica> replicas, int64_t deltas_in_a_row = 0) {
  return {std::move(replicas), LastCommit::kAlike, deltas_in_a_row};
}

class DecidePublishTest : public testing::Test {
 protected:
  // Each is on a node of its own, but for the second.
  const PublishFacts::Replica waiting_{.nodes = {1}, .waiting = true};
  const PublishFacts::Replica waiting_on_the_same_node_ = waiting_;
  const PublishFacts::Replica waiting_elsewhere_{.nodes = {2, 3}, .waiting = true};
  const PublishFacts::Replica busy_{.nodes = {4}};
  const PublishFacts::Replica busy_joiner_{.nodes = {5}, .behind = true};
  const PublishFacts::Replica waiting_joiner_{.nodes = {6}, .waiting = true, .behind = true};
  const PublishFacts::Replica audited_{.nodes = {7}, .audited = true};
};

TEST_F(DecidePublishTest, TheSnapshotDetectorStoresEveryVersionAndWaitsForNobody) {
  const Spec spec;
  const Spec every_third{.full_every = 2};
  ExpectPlans({
      {"first", spec, {{waiting_joiner_}}, "changes: SNAPSHOT keep: STORE starts_over: true"},
      {"next", spec, Next({waiting_}), "changes: SNAPSHOT keep: STORE"},
      {"no replica", spec, Next({}), "changes: SNAPSHOT keep: STORE"},
      {"new layout",
       spec,
       {{busy_}, LastCommit::kOutdated},
       "changes: SNAPSHOT keep: STORE starts_over: true"},
      {"before fullEvery", every_third, Next({waiting_}, 1), "changes: SNAPSHOT keep: STORE"},
      {"at fullEvery", every_third, Next({waiting_}, 2), "changes: RESEND keep: STORE"},
      {"merged", {.lora = Spec::Lora::kMerged}, Next({busy_}), "changes: SNAPSHOT keep: STORE lora: MERGED"},
      {"all screened",
       {.reject_non_finite = true},
       Next({}),
       "changes: SNAPSHOT keep: STORE screening: SCREEN_ALL"},
  });
}

TEST_F(DecidePublishTest, AFullVersionIsReadLiveOnlyIfEveryReplicaWaitsOnNodesOfItsOwn) {
  const Spec spec{.mode = Spec::Mode::kFull};
  ExpectPlans({
      {"first", spec, {{waiting_joiner_}}, "keep: LIVE awaited: EVERYBODY starts_over: true"},
      {"all wait", spec, Next({waiting_, waiting_elsewhere_}), "keep: LIVE awaited: EVERYBODY"},
      {"one is busy", spec, Next({waiting_, busy_}), "keep: BUFFER"},
      {"two share a node", spec, Next({waiting_, waiting_on_the_same_node_}), "keep: BUFFER"},
      {"no replica", spec, Next({}), "keep: BUFFER"},
      {"fullEvery is idle", {.mode = Spec::Mode::kFull, .full_every = 1}, Next({busy_}, 1), "keep: BUFFER"},
  });
}

TEST_F(DecidePublishTest, ATrainerOnGpusThatServesIsReadLiveByItsOwnNodes) {
  const Spec spec{.mode = Spec::Mode::kFull};
  const auto serving = [](std::vector<PublishFacts::Replica> replicas) {
    return PublishFacts{std::move(replicas), LastCommit::kAlike, /*deltas_in_a_row=*/1, {4, 7}};
  };
  ExpectPlans({
      {"all on its nodes", spec, serving({busy_, audited_}), "keep: LIVE awaited: EVERYBODY"},
      {"one elsewhere", spec, serving({busy_, waiting_}), "keep: BUFFER"},
      {"no replica", spec, serving({}), "keep: BUFFER"},
      {"not in mode Delta",
       {.detector = Spec::Detector::kAdamW, .full_every = 1},
       serving({busy_}),
       "changes: RESEND keep: BUFFER starts_over: true"},
  });
}

TEST_F(DecidePublishTest, FingerprintsAreDeferredOnlyIfNothingNeedsThemBeforeTheCommit) {
  const Spec spec{.mode = Spec::Mode::kFull, .reject_non_finite = false};
  const Spec adapter{.mode = Spec::Mode::kFull, .lora = Spec::Lora::kAdapter, .reject_non_finite = false};
  PublishFacts relayed = Next({waiting_, waiting_elsewhere_});
  relayed.relayed = true;
  ExpectPlans({
      {"live", spec, Next({waiting_}),
       "screening: SCREEN_NOTHING keep: LIVE awaited: EVERYBODY fingerprinting: WHEN_FETCHED"},
      {"buffered", spec, Next({busy_}), "screening: SCREEN_NOTHING keep: BUFFER"},
      {"relayed", spec, relayed, "screening: SCREEN_NOTHING keep: LIVE awaited: EVERYBODY"},
      {"adapter", adapter, Next({waiting_}),
       "screening: SCREEN_NOTHING keep: LIVE awaited: EVERYBODY lora: ADAPTER"},
  });
}

TEST_F(DecidePublishTest, AdamWKeepsWholePiecesOnlyForReplicasThatNeedThem) {
  const Spec spec{.detector = Spec::Detector::kAdamW, .full_every = 2};
  ExpectPlans({
      {"first, waiting", spec, {{waiting_joiner_}}, "keep: LIVE awaited: EVERYBODY starts_over: true"},
      {"first, busy", spec, {{busy_joiner_}}, "keep: BUFFER starts_over: true"},
      {"all follow", spec, Next({waiting_, busy_}), "changes: ADAMW"},
      {"a busy joiner", spec, Next({waiting_, busy_joiner_}), "changes: ADAMW keep: BUFFER"},
      {"a waiting joiner", spec, Next({busy_, waiting_joiner_}),
       "changes: ADAMW keep: LIVE awaited: THOSE_IN_NEED"},
      {"an audit", spec, Next({audited_}), "changes: ADAMW keep: BUFFER"},
      {"new layout", spec, {{busy_}, LastCommit::kOutdated}, "changes: ADAMW keep: BUFFER starts_over: true"},
      {"at fullEvery", spec, Next({waiting_}, 2),
       "changes: RESEND keep: LIVE awaited: EVERYBODY starts_over: true"},
  });
}

TEST_F(DecidePublishTest, FrozenWeightsAreKeptOnlyForReplicasThatMayLackThem) {
  const Spec spec{.lora = Spec::Lora::kAdapter};
  const Spec audits_all{.lora = Spec::Lora::kAdapter, .scope = Spec::Scope::kAll};
  ExpectPlans({
      {"first",
       spec,
       {{busy_joiner_}},
       "changes: SNAPSHOT keep: STORE lora: ADAPTER keep_frozen: BUFFER starts_over: true"},
      {"all follow", spec, Next({waiting_, busy_}), "changes: SNAPSHOT keep: STORE lora: ADAPTER"},
      {"a busy joiner", spec, Next({busy_joiner_}),
       "changes: SNAPSHOT keep: STORE lora: ADAPTER keep_frozen: BUFFER"},
      {"a waiting joiner", spec, Next({busy_, waiting_joiner_}),
       "changes: SNAPSHOT keep: STORE lora: ADAPTER keep_frozen: LIVE awaited: THOSE_IN_NEED"},
      {"they have changed",
       spec,
       {{busy_}, LastCommit::kOutdated},
       "changes: SNAPSHOT keep: STORE lora: ADAPTER keep_frozen: BUFFER starts_over: true"},
      {"an audit of the adapter", spec, Next({audited_}), "changes: SNAPSHOT keep: STORE lora: ADAPTER"},
      {"an audit of all", audits_all, Next({audited_}),
       "changes: SNAPSHOT keep: STORE lora: ADAPTER keep_frozen: BUFFER"},
      {"mode Full",
       {.mode = Spec::Mode::kFull, .lora = Spec::Lora::kAdapter},
       Next({waiting_joiner_}),
       "keep: LIVE lora: ADAPTER keep_frozen: LIVE awaited: EVERYBODY"},
  });
}

}  // namespace
}  // namespace weightsync::coordinator
