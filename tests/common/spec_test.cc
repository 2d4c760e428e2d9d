#include "common/spec.h"

#include <gmock/gmock.h>

namespace weightsync {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

TEST(Spec, HasTheDocumentedDefaults) {
  for (const char* text : {"{}", "null", R"({"transfer": null})"}) {
    const absl::StatusOr<Spec> spec = ParseSpec(text);
    ASSERT_TRUE(spec.ok()) << spec.status();
    EXPECT_EQ(spec->mode, Spec::Mode::kDelta);
    EXPECT_EQ(spec->timeout, 5min);
    EXPECT_EQ(spec->verify_every, 1);
    ASSERT_EQ(spec->groups.size(), 1);
    EXPECT_EQ(spec->groups[0].name, "default");
    EXPECT_EQ(spec->groups[0].min_replicas, 1);
    EXPECT_EQ(spec->memory_limit, std::nullopt);
    EXPECT_TRUE(CheckSupported(*spec).ok());
  }
}

TEST(Spec, ReadsEveryField) {
  const absl::StatusOr<Spec> spec = ParseSpec(R"({
    "trainer": {"selector": {"matchLabels": {"job": "grpo"}}, "backend": "miles", "strategy": "megatron",
                "expertParallel": 8},
    "rollouts": [{"name": "actors", "minReplicas": 0, "keepBase": "Never",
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
      {R"({"trainer": {"backend": "verl", "strategy": "ddp"}})", "FSDP2 only"},
      {R"({"trainer": {"backend": "verl", "expertParallel": 2}})", "backend: miles"},
      {R"({"trainer": {"backend": "trl", "strategy": "megatron"}})", "no Megatron"},
      {R"({"transfer": {"mode": "Full", "detector": "AdamW"}})", "needs mode: Delta"},
      {R"({"transfer": {"detector": "AdamW"}, "checker": {"verifyEvery": 2}})", "verifyEvery: 1"},
      {R"({"checker": {"scope": "Adapter"}})", "needs spec.lora.mode"},
      {R"({"lora": {}, "lora": {}})", "repeats the key"},
      {"{\xff", "not valid JSON"},
      {std::string(5000, '['), "nested"},
      {std::string(2 << 20, ' '), "larger than its limit"},
  };
  for (const auto& [text, cause] : cases) {
    const absl::Status status = ParseSpec(text).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << cause;
    EXPECT_THAT(std::string(status.message()), HasSubstr(cause));
  }
}

TEST(Spec, ASettingThatCannotBeCarriedOutIsNotIgnored) {
  for (const char* text : {R"({"transfer": {"detector": "AdamW"}})", R"({"transfer": {"transport": "NCCL"}})",
                           R"({"lora": {"mode": "Merged"}})", R"({"checker": {"audit": "Startup"}})",
                           R"({"rollouts": [{"keepBase": "Always"}]})"}) {
    EXPECT_THAT(std::string(CheckSupported(ParseSpec(text).value()).message()), HasSubstr("this release"))
        << text;
  }
}

TEST(Quantity, FollowsKubernetes) {
  EXPECT_EQ(ParseQuantity("1024").value(), 1024);
  EXPECT_EQ(ParseQuantity("1.5Gi").value(), int64_t{3} << 29);
  EXPECT_EQ(ParseQuantity("2G").value(), 2'000'000'000);
  EXPECT_EQ(ParseQuantity("12e6").value(), 12'000'000);
  for (const char* text : {"", "Gi", "-1Gi", "0", "1 Gi", "1gi", "nan", "inf", "100Ei", "500m"}) {
    EXPECT_FALSE(ParseQuantity(text).ok()) << text;
  }
}

}  // namespace
}  // namespace weightsync
