#include "common/spec_syntax.h"

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/spec.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

constexpr size_t kMaxDurationText = 32;
// With no more, a number of milliseconds is whole in nanoseconds, so Go and Abseil cannot round apart.
constexpr size_t kMaxDurationDecimals = 6;
// The digits times the largest suffix then fit 128 bits.
constexpr size_t kMaxQuantityText = 20;
constexpr uint64_t kMaxQuantity = uint64_t{1} << 62;
constexpr size_t kMaxLabelName = 63;
constexpr size_t kMaxLabelPrefix = 253;

absl::string_view ConsumeDigits(absl::string_view& text) {
  const absl::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

absl::uint128 Power(uint64_t base, size_t exponent) {
  absl::uint128 power = 1;
  for (size_t i = 0; i < exponent; ++i) power *= base;
  return power;
}

// What a quantity's suffix multiplies by, or 0 if it is none.
absl::uint128 SuffixScale(absl::string_view suffix) {
  if (suffix.empty()) return 1;
  const bool binary = suffix.substr(1) == "i";
  if (binary || suffix.size() == 1) {
    const size_t place = absl::string_view(binary ? "KMGTPE" : "kMGTPE").find(suffix[0]);
    return place == absl::string_view::npos ? 0 : Power(binary ? 1024 : 1000, place + 1);
  }
  if (!absl::ConsumePrefix(&suffix, "e") && !absl::ConsumePrefix(&suffix, "E")) return 0;
  absl::ConsumePrefix(&suffix, "+");
  const absl::string_view digits = ConsumeDigits(suffix);
  size_t exponent = 0;
  if (!suffix.empty() || digits.size() > 2 || !absl::SimpleAtoi(digits, &exponent) || exponent > 18) return 0;
  return Power(10, exponent);
}

// Letters and digits, with any of `inner` between them.
bool IsWord(absl::string_view text, absl::string_view inner) {
  const auto allowed = [&](char each) { return absl::ascii_isalnum(each) || absl::StrContains(inner, each); };
  return !text.empty() && absl::ascii_isalnum(text.front()) && absl::ascii_isalnum(text.back()) &&
         std::ranges::all_of(text, allowed);
}

bool IsSubdomain(absl::string_view text) {
  if (text.size() > kMaxLabelPrefix || std::ranges::any_of(text, absl::ascii_isupper)) return false;
  const std::vector<absl::string_view> parts = absl::StrSplit(text, '.');
  return std::ranges::all_of(parts, [](absl::string_view part) { return IsWord(part, "-"); });
}

}  // namespace

std::optional<absl::Duration> ParseSpecDuration(const std::string& text) {
  if (text == "0") return absl::ZeroDuration();
  if (text.size() > kMaxDurationText) return std::nullopt;
  for (absl::string_view rest = text; !rest.empty();) {
    if (ConsumeDigits(rest).empty()) return std::nullopt;
    if (absl::ConsumePrefix(&rest, ".")) {
      const size_t decimals = ConsumeDigits(rest).size();
      if (decimals == 0 || decimals > kMaxDurationDecimals) return std::nullopt;
    }
    const auto consume = [&](const char* unit) { return absl::ConsumePrefix(&rest, unit); };
    if (!consume("ms") && !consume("s") && !consume("m") && !consume("h")) return std::nullopt;
  }
  absl::Duration duration;
  return absl::ParseDuration(text, &duration) ? std::optional(duration) : std::nullopt;
}

absl::StatusOr<int64_t> ParseQuantity(const std::string& text) {
  absl::string_view rest = text;
  const absl::string_view whole = ConsumeDigits(rest);
  const absl::string_view decimals = absl::ConsumePrefix(&rest, ".") ? ConsumeDigits(rest) : "";
  absl::uint128 digits = 0;
  if (text.size() <= kMaxQuantityText && absl::SimpleAtoi(absl::StrCat(whole, decimals), &digits)) {
    const absl::uint128 divisor = Power(10, decimals.size());
    const absl::uint128 bytes = (digits * SuffixScale(rest) + divisor - 1) / divisor;
    if (bytes > 0 && bytes <= kMaxQuantity) return static_cast<int64_t>(bytes);
  }
  return SpecError(Quoted(text), " is not a positive quantity of bytes, such as \"64Gi\".");
}

bool IsLabelKey(const std::string& text) {
  const size_t slash = text.find('/');
  if (slash == std::string::npos) return !text.empty() && IsLabelValue(text);
  return IsSubdomain(text.substr(0, slash)) && slash + 1 < text.size() &&
         IsLabelValue(text.substr(slash + 1));
}

bool IsLabelValue(const std::string& text) {
  return text.empty() || (text.size() <= kMaxLabelName && IsWord(text, "-_."));
}

}  // namespace weightsync
