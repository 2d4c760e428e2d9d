#include "common/spec.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

namespace weightsync {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

// Every field but the selectors.
auto Settings(const Spec& s) {
  const Spec::Group& g = s.groups.at(0);
  return std::tuple(s.backend, s.strategy, s.expert_parallel, s.groups.size(), g.name, g.min_replicas,
                    g.stale_after, g.keep_base, s.mode, s.detector, s.full_every, s.transport, s.timeout,
                    s.exclude, s.lora, s.verify_every, s.audit, s.audit_every, s.scope, s.skip, s.on_failure,
                    s.reject_non_finite, s.keep_failed_snapshot, s.memory_limit);
}

Selector TrainerSelector(const std::string& text) {
  const Spec spec = ParseSpec(R"({"trainer": {"selector": )" + text + "}}").value();
  EXPECT_TRUE(spec.trainer_selector.has_value());
  return spec.trainer_selector.value_or(Selector());
}

// tests/cluster/test_crd.py compares the API server's with the same file.
TEST(Spec, HasTheDefaultsOfTheCrd) {
  std::ifstream file(std::filesystem::path(__FILE__).parent_path() / "../spec/defaults.json");
  const absl::StatusOr<Spec> written = ParseSpec({std::istreambuf_iterator<char>(file), {}});
  ASSERT_TRUE(written.ok()) << written.status();
  for (const char* text : {"{}", "null", R"({"transfer": null, "rollouts": [{}]})"}) {
    const absl::StatusOr<Spec> spec = ParseSpec(text);
    ASSERT_TRUE(spec.ok()) << spec.status();
    EXPECT_EQ(Settings(*spec), Settings(*written));
    EXPECT_FALSE(spec->trainer_selector.has_value() || spec->groups[0].selector.has_value());
  }
}

TEST(Spec, ReadsEveryField) {
  const absl::StatusOr<Spec> spec = ParseSpec(R"({
    "trainer": {"selector": {"matchLabels": {"job": "grpo"}}, "backend": "miles", "strategy": "megatron",
                "expertParallel": 8},
    "rollouts": [{"name": "actors", "minReplicas": 0, "staleAfter": "1.5s", "keepBase": "Never",
                  "selector": {"matchExpressions": [{"key": "role", "operator": "In", "values": ["a"]}]}}],
    "transfer": {"mode": "Full", "detector": "Snapshot", "fullEvery": 7, "transport": "Host",
                 "timeout": "1m30s", "exclude": ["*.inv_freq"]},
    "lora": {"mode": "Adapter"},
    "checker": {"verifyEvery": 3, "audit": "Periodic", "auditEvery": 9, "scope": "Adapter", "skip": ["a"],
                "onFailure": "Halt", "keepFailedSnapshot": "2h"},
    "hostMemory": {"limit": "64Gi"}})");
  ASSERT_TRUE(spec.ok()) << spec.status();
  EXPECT_EQ(std::tie(spec->backend, spec->strategy, spec->expert_parallel),
            std::tuple(Spec::Backend::kMiles, "megatron", 8));
  const Spec::Group& group = spec->groups.at(0);
  EXPECT_EQ(std::tie(group.name, group.min_replicas, group.keep_base),
            std::tuple("actors", 0, Spec::KeepBase::kNever));
  EXPECT_EQ(std::tie(spec->mode, spec->full_every, spec->transport),
            std::tuple(Spec::Mode::kFull, 7, Spec::Transport::kHost));
  EXPECT_EQ(group.stale_after, 1500ms);
  EXPECT_TRUE(group.selector.has_value() && group.selector->Matches({{"role", "a"}}) &&
              !group.selector->Matches({{"job", "grpo"}}));
  EXPECT_EQ(spec->timeout, 90s);
  EXPECT_THAT(spec->exclude, testing::ElementsAre("*.inv_freq"));
  EXPECT_EQ(spec->lora, Spec::Lora::kAdapter);
  EXPECT_EQ(std::tie(spec->verify_every, spec->audit, spec->audit_every, spec->scope, spec->on_failure),
            std::tuple(3, Spec::Audit::kPeriodic, 9, Spec::Scope::kAdapter, Spec::OnFailure::kHalt));
  EXPECT_EQ(spec->keep_failed_snapshot, 2h);
  EXPECT_EQ(spec->memory_limit, int64_t{64} << 30);
}

TEST(Spec, NamesTheFieldAndTheCause) {
  const std::pair<std::string, const char*> cases[] = {
      {R"({"Transfer": {}})", "Did you mean transfer?"},
      {R"({"transfer": []})", "spec.transfer must be an object"},
      {R"({"transfer": {"timeout": 30}})", "spec.transfer.timeout must be a duration"},
      {R"({"transfer": {"timeout": "0s"}})", "from 100ms"},
      {R"({"transfer": {"timeout": "inf"}})", "to 720h"},
      {R"({"transfer": {"fullEvery": 1.5}})", "must be a whole number, not 1.5"},
      {R"({"transfer": {"fullEvery": true}})", "must be a whole number"},
      {R"({"transfer": {"fullEvery": 18446744073709551615}})", "must be from 0 to"},
      {R"({"transfer": {"exclude": "a"}})", "spec.transfer.exclude must be a list"},
      {R"({"transfer": {"exclude": ["a", null]}})", "spec.transfer.exclude[1] is empty"},
      {R"({"rollouts": []})", "at least one group"},
      {R"({"rollouts": [{}, {}]})", "spec.rollouts[1].name repeats \"default\""},
      {R"({"trainer": {"selector": {"matchLabels": {"a": 1}}}})", "matchLabels.a must be a string"},
      {R"({"hostMemory": {"limit": "64GB"}})", "spec.hostMemory.limit must be a positive quantity"},
      {R"({"trainer": {"backend": "verl", "expertParallel": 2}})", "backend: miles"},
      {R"({"lora": {}, "lora": {}})", "repeats the key"},
      {"{\xff", "not valid JSON"},
      {std::string("{}") + '\0' + R"({"transfer": {"mode": "Full"}})", "a NUL byte at offset 2"},
      {std::string(5000, '['), "nested"},
      {std::string(2 << 20, ' '), "larger than its limit"},
  };
  for (const auto& [text, cause] : cases) {
    const absl::Status status = ParseSpec(text).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << cause;
    EXPECT_THAT(std::string(status.message()), HasSubstr(cause));
  }
}

TEST(Spec, KeepsWhatItCanReadButNoPartOfASelector) {
  for (const std::string fault : {R"("matchExpressions": [{"key": "b", "operator": "Gt"}])",
                                  R"("matchExpressions": [{"key": "b", "operator": "NotIn"}])",
                                  R"("matchExpressions": {})", R"("matchFields": [])"}) {
    Spec spec;
    const absl::Status status = ReadSpec(R"({"trainer": {"other": 1, "selector": {"matchLabels": {"a": "1"}}},
        "rollouts": [{"selector": {"matchLabels": {"a": "1"}, )" +
                                             fault + R"(}},
                     {"name": "second", "selector": {}}]})",
                                         spec);
    EXPECT_FALSE(status.ok());
    EXPECT_TRUE(spec.trainer_selector.has_value());
    EXPECT_FALSE(spec.groups.at(0).selector.has_value()) << fault;
    EXPECT_TRUE(spec.groups.at(1).selector.has_value());
  }
}

TEST(Selector, MatchesAsKubernetesDoes) {
  const PodLabels pods[] = {{}, {{"a", ""}}, {{"a", "1"}}, {{"b", "1"}, {"a", "2"}}, {{"b", "1"}}};
  const std::pair<const char*, const char*> cases[] = {
      {"{}", "YYYYY"},
      {R"({"matchLabels": {"a": "1"}})", "--Y--"},
      {R"({"matchLabels": {"a": null}})", "-Y---"},
      {R"({"matchLabels": {"a": "2", "b": "1"}})", "---Y-"},
      {R"({"matchExpressions": [{"key": "a", "operator": "In", "values": ["1", "2"]}]})", "--YY-"},
      {R"({"matchExpressions": [{"key": "a", "operator": "NotIn", "values": ["1", ""]}]})", "Y--YY"},
      {R"({"matchExpressions": [{"key": "a", "operator": "Exists"}]})", "-YYY-"},
      {R"({"matchExpressions": [{"key": "a", "operator": "DoesNotExist"}]})", "Y---Y"},
      {R"({"matchLabels": {"b": "1"}, "matchExpressions": [{"key": "a", "operator": "Exists"}]})", "---Y-"},
  };
  for (const auto& [text, expected] : cases) {
    const Selector selector = TrainerSelector(text);
    std::string matched;
    for (const PodLabels& labels : pods) matched += selector.Matches(labels) ? 'Y' : '-';
    EXPECT_EQ(matched, expected) << text;
  }
}

TEST(Quantity, FollowsKubernetes) {
  EXPECT_EQ(ParseQuantity("1024").value(), 1024);
  EXPECT_EQ(ParseQuantity("1.5Gi").value(), int64_t{3} << 29);
  EXPECT_EQ(ParseQuantity("2G").value(), 2'000'000'000);
  EXPECT_EQ(ParseQuantity("12e6").value(), 12'000'000);
  EXPECT_EQ(ParseQuantity("0.1Ki").value(), 103);
  EXPECT_EQ(ParseQuantity("1.1k").value(), 1100);
  for (const char* text : {"", "Gi", "-1Gi", "0", "1 Gi", "1gi", "nan", "inf", "100Ei", "500m"}) {
    EXPECT_FALSE(ParseQuantity(text).ok()) << text;
  }
}

}  // namespace
}  // namespace weightsync
