#include "common/spec_field.h"

#include <cmath>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "common/spec.h"
#include "common/spec_syntax.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

using Json = nlohmann::json;

constexpr int64_t kMaxCount = INT32_MAX;
constexpr absl::Duration kMaxDuration = absl::Hours(24 * 30);

// kubectl sends 2.0 and 1e3 as integers, so they count as whole here too.
std::optional<int64_t> WholeNumber(const Json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number)) return std::nullopt;
  if (std::abs(number) >= 0x1p63) return number < 0 ? INT64_MIN : INT64_MAX;
  return value.get<int64_t>();
}

}  // namespace

SpecField::SpecField(const Json* value, std::string path, absl::Status& status)
    : value_(value != nullptr && !value->is_null() ? value : nullptr),
      path_(std::move(path)),
      status_(status) {}

void SpecField::Fail(const std::string& problem) const { status_.Update(SpecError(path_, " ", problem)); }

void SpecField::Expected(const std::string& what) const {
  const std::string shown = present() ? value_->dump(-1, ' ', true).substr(0, 80) : "empty";
  Fail(absl::StrCat("must be ", what, ", not ", shown, "."));
}

const SpecField& SpecField::Object(const std::vector<std::string>& keys) const {
  if (!Is(&Json::is_object, "an object")) return *this;
  for (const auto& item : value_->items()) {
    if (std::ranges::find(keys, item.key()) != keys.end()) continue;
    Fail(absl::StrCat("has no field ", Quoted(item.key()), ".", Suggestion(item.key(), keys),
                      " Its fields are ", absl::StrJoin(keys, ", "), "."));
    break;
  }
  return *this;
}

SpecField SpecField::operator[](const std::string& key) const {
  const bool found = present() && value_->is_object() && value_->contains(key);
  return {found ? &value_->at(key) : nullptr, absl::StrCat(path_, ".", absl::CHexEscape(key)), status_};
}

std::vector<std::string> SpecField::Keys(size_t most) const {
  std::vector<std::string> keys;
  if (!Is(&Json::is_object, "an object") || !HasAtMost(most)) return keys;
  for (const auto& item : value_->items()) keys.push_back(item.key());
  return keys;
}

std::vector<SpecField> SpecField::Items(size_t most) const {
  std::vector<SpecField> items;
  if (!Is(&Json::is_array, "a list") || !HasAtMost(most)) return items;
  for (const Json& item : *value_) {
    items.emplace_back(&item, absl::StrCat(path_, "[", items.size(), "]"), status_);
    if (item.is_null()) items.back().Fail("is empty.");
  }
  return items;
}

void SpecField::Read(std::string& out) const {
  if (Is(&Json::is_string, "a string")) out = value_->get<std::string>();
}

void SpecField::Read(bool& out) const {
  if (Is(&Json::is_boolean, "true or false")) out = value_->get<bool>();
}

void SpecField::Read(int64_t& out, int64_t least) const {
  if (!present()) return;
  const std::optional<int64_t> number = WholeNumber(*value_);
  if (!number) return Expected("a whole number");
  if (*number < least || *number > kMaxCount) {
    return Expected(absl::StrCat("from ", least, " to ", kMaxCount));
  }
  out = *number;
}

void SpecField::Read(Duration& out, absl::Duration least) const {
  if (!present()) return;
  const auto parsed = ParseSpecDuration(value_->is_string() ? value_->get<std::string>() : "");
  if (!parsed || *parsed < least || *parsed > kMaxDuration) {
    return Expected(absl::StrCat("a duration such as \"30s\" or \"5m\", from ", absl::FormatDuration(least),
                                 " to ", absl::FormatDuration(kMaxDuration)));
  }
  out = absl::ToChronoNanoseconds(*parsed);
}

void SpecField::ReadQuantity(std::optional<int64_t>& out) const {
  if (!present()) return;
  const auto bytes = ParseQuantity(value_->is_string() ? value_->get<std::string>()
                                                       : absl::StrCat(WholeNumber(*value_).value_or(0)));
  if (!bytes.ok()) return Expected("a positive quantity of bytes, such as \"64Gi\", up to 4Ei");
  out = *bytes;
}

std::optional<size_t> SpecField::Choice(const std::vector<std::string>& names) const {
  if (!present()) return std::nullopt;
  const auto found = std::ranges::find(names, value_->is_string() ? value_->get<std::string>() : "");
  if (found != names.end()) return found - names.begin();
  Expected("one of " + absl::StrJoin(names, ", "));
  return std::nullopt;
}

bool SpecField::Is(bool (Json::*test)() const noexcept, const char* kind) const {
  if (present() && !(value_->*test)()) Expected(kind);
  return present() && (value_->*test)();
}

bool SpecField::HasAtMost(size_t most) const {
  if (value_->size() <= most) return true;
  Fail(absl::StrCat("must have at most ", most, " items, not ", value_->size(), "."));
  return false;
}

}  // namespace weightsync
