#include "common/spec_field.h"
#include "common/spec_syntax.h"
#include "common/text.h"

namespace weightsync {
namespace {

constexpr size_t kMaxRequirements = 64;
constexpr size_t kMaxLabelValues = 1024;

constexpr char kLabelKeyForm[] =
    "a label key: an optional DNS prefix and '/', then up to 63 letters, digits, '-', '_' and '.'";

std::string ReadLabelValue(const SpecField& field) {
  std::string value;
  field.Read(value);
  if (!IsLabelValue(value)) {
    field.Expected("a label value: up to 63 letters and digits, with '-', '_' and '.' between them");
  }
  return value;
}

Selector::Requirement ReadExpression(const SpecField& expression) {
  Selector::Requirement requirement;
  expression.Object({"key", "operator", "values"});
  if (!expression["key"].present() || !expression["operator"].present()) {
    expression.Fail("needs a key and an operator.");
  }
  expression["key"].Read(requirement.key);
  if (!IsLabelKey(requirement.key)) expression["key"].Expected(kLabelKeyForm);
  expression["operator"].ReadEnum(requirement.op, {"In", "NotIn", "Exists", "DoesNotExist"});
  for (const SpecField& value : expression["values"].Items(kMaxLabelValues)) {
    requirement.values.push_back(ReadLabelValue(value));
  }
  const bool compares =
      requirement.op == Selector::Operator::kIn || requirement.op == Selector::Operator::kNotIn;
  if (compares == requirement.values.empty()) {
    expression.Fail("is invalid: In and NotIn need values, and Exists and DoesNotExist take none.");
  }
  return requirement;
}

}  // namespace

void SpecField::Read(std::optional<Selector>& out) const {
  if (!present()) return;
  absl::Status status;
  const SpecField field(value_, path_, status);
  field.Object({"matchLabels", "matchExpressions"});
  Selector selector;
  const SpecField labels = field["matchLabels"];
  for (const std::string& key : labels.Keys(kMaxRequirements)) {
    if (!IsLabelKey(key)) labels.Fail("has " + Quoted(key) + ", and each key must be " + kLabelKeyForm + ".");
    selector.requirements.push_back({key, Selector::Operator::kIn, {ReadLabelValue(labels[key])}});
  }
  for (const SpecField& expression : field["matchExpressions"].Items(kMaxRequirements)) {
    selector.requirements.push_back(ReadExpression(expression));
  }
  if (status.ok()) out = std::move(selector);
  status_.Update(status);
}

}  // namespace weightsync
