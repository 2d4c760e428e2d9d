#include "common/spec.h"

#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/json.h"
#include "common/protocol.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxSpecBytes = 1 << 20;
constexpr int64_t kMaxCount = INT32_MAX;
constexpr absl::Duration kMaxDuration = absl::Hours(24 * 30);

// A value at a path in the spec. An absent or null value leaves every default as it is, and only the
// first error is kept, so that a caller reads all fields and then looks once.
class Field {
 public:
  Field(const Json* value, std::string path, absl::Status& status)
      : value_(value != nullptr && !value->is_null() ? value : nullptr),
        path_(std::move(path)),
        status_(status) {}

  bool present() const { return value_ != nullptr; }

  void Fail(const std::string& problem) const { status_.Update(SpecError(path_, " ", problem)); }

  // Declares the field an object with no other keys than these.
  const Field& Object(const std::vector<std::string>& keys) const {
    if (!Is(&Json::is_object, "an object")) return *this;
    for (const auto& item : value_->items()) {
      if (std::ranges::find(keys, item.key()) != keys.end()) continue;
      Fail(absl::StrCat("has no field ", Quoted(item.key()), ".", Suggestion(item.key(), keys),
                        " Its fields are ", absl::StrJoin(keys, ", "), "."));
    }
    return *this;
  }

  Field operator[](const std::string& key) const {
    const bool found = present() && value_->is_object() && value_->contains(key);
    return {found ? &value_->at(key) : nullptr, absl::StrCat(path_, ".", key), status_};
  }

  std::vector<Field> Items() const {
    std::vector<Field> items;
    if (!Is(&Json::is_array, "a list")) return items;
    for (const Json& item : *value_) {
      items.emplace_back(&item, absl::StrCat(path_, "[", items.size(), "]"), status_);
      if (item.is_null()) items.back().Fail("is empty.");
    }
    return items;
  }

  void Read(std::string& out) const {
    if (Is(&Json::is_string, "a string")) out = value_->get<std::string>();
  }

  void Read(std::vector<std::string>& out) const {
    for (const Field& item : Items()) item.Read(out.emplace_back());
  }

  void Read(int64_t& out, int64_t least) const {
    if (!Is(&Json::is_number_integer, "a whole number")) return;
    if (const auto number = value_->get<double>(); number < least || number > kMaxCount) {
      return Expected(absl::StrCat("from ", least, " to ", kMaxCount));
    }
    out = value_->get<int64_t>();
  }

  void Read(Duration& out, absl::Duration least) const {
    if (!present()) return;
    absl::Duration parsed;
    if (!value_->is_string() || !absl::ParseDuration(value_->get<std::string>(), &parsed) || parsed < least ||
        parsed > kMaxDuration) {
      return Expected(absl::StrCat("a duration such as \"30s\" or \"5m\", from ", absl::FormatDuration(least),
                                   " to ", absl::FormatDuration(kMaxDuration)));
    }
    out = absl::ToChronoNanoseconds(parsed);
  }

  // `names` are in the enum's order.
  template <typename Enum>
  void ReadEnum(Enum& out, const std::vector<std::string>& names) const {
    if (const auto index = Choice(names)) out = static_cast<Enum>(*index);
  }

  std::optional<size_t> Choice(const std::vector<std::string>& names) const {
    if (!present()) return std::nullopt;
    const auto found = std::ranges::find(names, value_->is_string() ? value_->get<std::string>() : "");
    if (found != names.end()) return found - names.begin();
    Expected("one of " + absl::StrJoin(names, ", "));
    return std::nullopt;
  }

  void ReadQuantity(std::optional<int64_t>& out) const {
    if (!present()) return;
    const auto bytes = ParseQuantity(value_->is_string()   ? value_->get<std::string>()
                                     : value_->is_number() ? value_->dump()
                                                           : "");
    if (!bytes.ok()) return Expected("a positive quantity of bytes, such as \"64Gi\"");
    out = *bytes;
  }

  void CheckLabels() const {
    if (!Is(&Json::is_object, "an object")) return;
    for (const auto& item : value_->items()) (*this)[item.key()].Is(&Json::is_string, "a string");
  }

 private:
  bool Is(bool (Json::*test)() const noexcept, const char* kind) const {
    if (present() && !(value_->*test)()) Expected(kind);
    return present() && (value_->*test)();
  }

  void Expected(const std::string& what) const {
    Fail(absl::StrCat("must be ", what, ", not ", value_->dump(-1, ' ', true).substr(0, 80), "."));
  }

  const Json* value_;
  std::string path_;
  absl::Status& status_;
};

void CheckSelector(const Field& selector) {
  selector.Object({"matchLabels", "matchExpressions"})["matchLabels"].CheckLabels();
  for (const Field& expression : selector["matchExpressions"].Items()) {
    expression.Object({"key", "operator", "values"});
    std::string key;
    std::vector<std::string> values;
    expression["key"].Read(key);
    expression["values"].Read(values);
    if (!expression["operator"].Choice({"In", "NotIn", "Exists", "DoesNotExist"}) || key.empty()) {
      expression.Fail("needs a key and an operator.");
    }
  }
}

void ReadTrainer(const Field& trainer, Spec& spec) {
  trainer.Object({"selector", "backend", "strategy", "expertParallel"});
  CheckSelector(trainer["selector"]);
  trainer["backend"].ReadEnum(spec.backend, {"torch", "trl", "verl", "miles", "areal"});
  if (trainer["strategy"].Choice({"ddp", "fsdp2", "megatron"})) trainer["strategy"].Read(spec.strategy);
  trainer["expertParallel"].Read(spec.expert_parallel, 1);
}

void ReadRollouts(const Field& rollouts, Spec& spec) {
  if (!rollouts.present()) return;
  spec.groups.clear();
  std::set<std::string> names;
  for (const Field& item : rollouts.Items()) {
    Spec::Group& group = spec.groups.emplace_back();
    item.Object({"name", "selector", "minReplicas", "keepBase"});
    item["name"].Read(group.name);
    if (group.name.empty() || group.name.size() > kMaxName) {
      item["name"].Fail(absl::StrCat("must have 1 to ", kMaxName, " bytes."));
    }
    if (!names.insert(group.name).second) item["name"].Fail("repeats " + Quoted(group.name) + ".");
    CheckSelector(item["selector"]);
    item["minReplicas"].Read(group.min_replicas, 0);
    item["keepBase"].ReadEnum(group.keep_base, {"Auto", "Always", "Never"});
  }
  if (spec.groups.empty()) rollouts.Fail("needs at least one group.");
}

void ReadTransfer(const Field& transfer, Spec& spec) {
  transfer.Object({"mode", "detector", "fullEvery", "transport", "timeout", "exclude"});
  transfer["mode"].ReadEnum(spec.mode, {"Delta", "Full"});
  transfer["detector"].ReadEnum(spec.detector, {"Snapshot", "AdamW"});
  transfer["fullEvery"].Read(spec.full_every, 0);
  transfer["transport"].ReadEnum(spec.transport, {"Auto", "NCCL", "Host"});
  transfer["timeout"].Read(spec.timeout, absl::Milliseconds(100));
  transfer["exclude"].Read(spec.exclude);
}

void ReadChecker(const Field& checker, Spec& spec) {
  checker.Object({"verifyEvery", "audit", "auditEvery", "scope", "skip", "onFailure", "keepFailedSnapshot"});
  checker["verifyEvery"].Read(spec.verify_every, 0);
  checker["audit"].ReadEnum(spec.audit, {"Never", "Startup", "Periodic"});
  checker["auditEvery"].Read(spec.audit_every, 1);
  checker["scope"].ReadEnum(spec.scope, {"Auto", "All", "Adapter"});
  checker["skip"].Read(spec.skip);
  checker["onFailure"].ReadEnum(spec.on_failure, {"Repair", "Halt"});
  checker["keepFailedSnapshot"].Read(spec.keep_failed_snapshot, absl::ZeroDuration());
}

}  // namespace

absl::StatusOr<Spec> ParseSpec(const std::string& text) {
  Spec spec;
  RETURN_IF_ERROR(ReadSpec(text, spec));
  return spec;
}

absl::Status ReadSpec(const std::string& text, Spec& spec) {
  const absl::StatusOr<Json> json = ParseJson(text, "spec", kMaxSpecBytes);
  if (!json.ok()) return json.status();
  absl::Status status;
  const Field root(&*json, "spec", status);
  root.Object({"trainer", "rollouts", "transfer", "lora", "checker", "hostMemory"});
  ReadTrainer(root["trainer"], spec);
  ReadRollouts(root["rollouts"], spec);
  ReadTransfer(root["transfer"], spec);
  root["lora"].Object({"mode"})["mode"].ReadEnum(spec.lora, {"None", "Adapter", "Merged"});
  ReadChecker(root["checker"], spec);
  root["hostMemory"].Object({"limit"})["limit"].ReadQuantity(spec.memory_limit);
  RETURN_IF_ERROR(status);
  return CheckRules(spec);
}

absl::StatusOr<int64_t> ParseQuantity(const std::string& text) {
  static constexpr std::pair<const char*, double> kSuffixes[] = {
      {"Ki", 0x1p10}, {"Mi", 0x1p20}, {"Gi", 0x1p30}, {"Ti", 0x1p40}, {"Pi", 0x1p50},
      {"Ei", 0x1p60}, {"k", 1e3},     {"M", 1e6},     {"G", 1e9},     {"T", 1e12},
      {"P", 1e15},    {"E", 1e18},    {"", 1}};
  for (const auto& [suffix, scale] : kSuffixes) {
    absl::string_view digits = text;
    double number = 0;
    if (!absl::ConsumeSuffix(&digits, suffix) || digits.empty() || absl::ascii_isspace(digits.back()) ||
        !absl::SimpleAtod(digits, &number)) {
      continue;
    }
    if (number * scale >= 1 && number * scale <= 0x1p62)
      return static_cast<int64_t>(std::ceil(number * scale));
  }
  return SpecError(Quoted(text), " is not a positive quantity of bytes, such as \"64Gi\".");
}

}  // namespace weightsync
