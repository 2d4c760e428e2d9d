// The spec parser and its rules. An input is JSON text.

#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "common/spec.h"
#include "common/text.h"
#include "tests/fuzz/target.h"

namespace weightsync::fuzz {
namespace {

using Json = nlohmann::json;

template <typename Enum>
const char* NameOf(Enum value, const std::vector<const char*>& names) {
  return names.at(static_cast<size_t>(value));
}

std::string Print(Duration duration) {
  const int64_t nanoseconds = std::chrono::nanoseconds(duration).count();
  return absl::StrFormat("%d.%06dms", nanoseconds / 1'000'000, nanoseconds % 1'000'000);
}

// matchLabels comes back as expressions, as far as the limit on those allows.
Json Print(const std::optional<Selector>& selector) {
  if (!selector) return nullptr;
  constexpr size_t kMostExpressions = 64;
  Json expressions = Json::array();
  for (const auto& [key, op, values] : selector->requirements) {
    if (expressions.size() == kMostExpressions) break;
    const char* name = NameOf(op, {"In", "NotIn", "Exists", "DoesNotExist"});
    expressions.push_back({{"key", key}, {"operator", name}, {"values", values}});
  }
  return {{"matchExpressions", expressions}};
}

Json Print(const Spec& spec) {
  Json out;
  out["trainer"] = {{"selector", Print(spec.trainer_selector)},
                    {"backend", NameOf(spec.backend, {"torch", "trl", "verl", "miles", "areal"})},
                    {"expertParallel", spec.expert_parallel}};
  if (!spec.strategy.empty()) out["trainer"]["strategy"] = spec.strategy;
  for (const Spec::Group& group : spec.groups) {
    out["rollouts"].push_back({{"name", group.name},
                               {"selector", Print(group.selector)},
                               {"minReplicas", group.min_replicas},
                               {"staleAfter", Print(group.stale_after)},
                               {"keepBase", NameOf(group.keep_base, {"Auto", "Always", "Never"})}});
  }
  out["transfer"] = {{"mode", NameOf(spec.mode, {"Delta", "Full"})},
                     {"detector", NameOf(spec.detector, {"Snapshot", "AdamW"})},
                     {"fullEvery", spec.full_every},
                     {"transport", NameOf(spec.transport, {"Auto", "NCCL", "Host", "RDMA"})},
                     {"timeout", Print(spec.timeout)},
                     {"exclude", spec.exclude}};
  out["lora"]["mode"] = NameOf(spec.lora, {"None", "Adapter", "Merged"});
  out["checker"] = {{"verifyEvery", spec.verify_every},
                    {"audit", NameOf(spec.audit, {"Never", "Startup", "Periodic"})},
                    {"auditEvery", spec.audit_every},
                    {"scope", NameOf(spec.scope, {"Auto", "All", "Adapter"})},
                    {"skip", spec.skip},
                    {"onFailure", NameOf(spec.on_failure, {"Repair", "Halt"})},
                    {"keepFailedSnapshot", Print(spec.keep_failed_snapshot)}};
  if (spec.reject_non_finite) out["checker"]["rejectNonFinite"] = *spec.reject_non_finite;
  if (spec.memory_limit) out["hostMemory"]["limit"] = *spec.memory_limit;
  return out;
}

// No value that the user wrote was passed over or changed.
void CheckKept(const Json& written, const Json& printed) {
  const Json leaves = written.flatten();
  for (const auto& [path, value] : leaves.items()) {
    if (value.is_null() || path.find("/selector/") != std::string::npos) continue;
    const Json& kept = printed.at(Json::json_pointer(path));
    if (kept == value) continue;
    REQUIRE(value.is_string());
    if (path == "/hostMemory/limit") {
      REQUIRE(kept == ParseQuantity(value).value());
    } else {
      absl::Duration asked;
      REQUIRE(absl::ParseDuration(value.get<std::string>(), &asked));
      REQUIRE(kept == Print(absl::ToChronoNanoseconds(asked)));
    }
  }
}

bool RunSpec(std::string_view input) {
  const std::string text(input);
  const absl::StatusOr<Spec> spec = ParseSpec(text);
  if (!spec.ok()) {
    // The message goes into protos and a resource's status, which take only UTF-8.
    const std::string message(spec.status().message());
    REQUIRE(absl::IsInvalidArgument(spec.status()) && message.starts_with("spec"));
    REQUIRE(Clipped(message, message.size()) == message);
    return false;
  }
  REQUIRE(text.find('\0') == std::string::npos);  // JSON has none, but its reader takes one for the end.
  const Json printed = Print(*spec);
  CheckKept(Json::parse(text), printed);
  const absl::StatusOr<Spec> again = ParseSpec(printed.dump());
  REQUIRE(again.ok() && Print(*again) == printed);
  return true;
}

std::vector<std::string> SpecSeeds() {
  return {
      "{}",
      Print(Spec()).dump(),
      R"({"trainer": {"selector": {"matchLabels": {"example.com/job": "grpo"}}, "backend": "miles",
                      "strategy": "megatron", "expertParallel": 8},
          "rollouts": [{"name": "actors", "minReplicas": 0, "staleAfter": "1.5s", "keepBase": "Never",
                        "selector": {"matchExpressions": [{"key": "a", "operator": "In", "values": ["b"]},
                                                          {"key": "c", "operator": "DoesNotExist"}]}},
                       {"name": "j\u00fcdges", "keepBase": "Always"}],
          "transfer": {"mode": "Full", "fullEvery": 7, "transport": "Host", "exclude": ["*.inv_freq"]}})",
      R"({"trainer": {"backend": "verl", "strategy": "fsdp2"}, "lora": {"mode": "Adapter"},
          "checker": {"verifyEvery": 3, "audit": "Periodic", "auditEvery": 9e0, "scope": "Adapter",
                      "skip": ["a"], "onFailure": "Halt", "keepFailedSnapshot": "0", "rejectNonFinite": true},
          "hostMemory": {"limit": "1.5Gi"}})",
      R"({"trainer": {"backend": "trl", "strategy": "ddp"}, "lora": {"mode": "Merged"},
          "transfer": {"detector": "AdamW", "transport": "NCCL", "timeout": "1h2m3s4ms"},
          "hostMemory": {"limit": "12e+6"}})",
      R"({"transfer": {"transport": "RDMA"}})",
  };
}

// Changes one value, or takes one over from a seed, so that the text stays JSON.
void MutateSpec(std::string& input, std::minstd_rand& random, MutateBytes mutate_bytes) {
  static const std::vector<std::string> seeds = SpecSeeds();
  try {
    Json spec = Json::parse(input);
    const bool own = random() % 2 == 0;
    const Json leaves = (own ? spec : Json::parse(seeds[random() % seeds.size()])).flatten();
    const auto leaf = std::next(leaves.begin(), random() % leaves.size());
    std::string text = leaf->is_string() ? leaf->get<std::string>() : leaf->dump();
    if (own) mutate_bytes(text);
    spec[Json::json_pointer(leaf.key())] = leaf->is_string() ? Json(text) : Json::parse(text);
    input = spec.dump();
  } catch (const Json::exception&) {
    mutate_bytes(input);
  }
}

}  // namespace

const Target kSpec = {RunSpec, SpecSeeds, MutateSpec};

}  // namespace weightsync::fuzz
