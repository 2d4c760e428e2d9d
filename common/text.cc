#include "common/text.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace weightsync {
namespace {

constexpr size_t kListed = 5;
// Bounds the time that a suggestion takes, in cells of the edit-distance table.
constexpr size_t kSearchBudget = 200'000'000;

size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 0; i < a.size(); ++i) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replace = diagonal + (absl::ascii_tolower(a[i]) != absl::ascii_tolower(b[j]) ? 1 : 0);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replace, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string HumanBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  double value = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTPE";
  for (; value >= 1024; value /= 1024) ++unit;
  return absl::StrFormat("%.1f %ciB", value, *unit);
}

std::string Quoted(const std::string& text) { return absl::StrCat("\"", absl::Utf8SafeCEscape(text), "\""); }

std::string Clipped(const std::string& text, size_t bytes) {
  const std::string head = text.size() <= bytes ? text : text.substr(0, bytes - 3) + "...";
  // The JSON writer drops whatever is not UTF-8, such as a character that was cut in two.
  using Json = nlohmann::json;
  return Json::parse(Json(head).dump(-1, ' ', false, Json::error_handler_t::ignore)).get<std::string>();
}

std::string Counted(int64_t count, const std::string& noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string Listed(const std::vector<std::string>& items) {
  if (items.size() <= kListed) return absl::StrJoin(items, ", ");
  return absl::StrCat(absl::StrJoin(items.begin(), items.begin() + kListed, ", "), " and ",
                      items.size() - kListed, " more");
}

std::string Suggestion(const std::string& name, const std::vector<std::string>& candidates) {
  const std::string* best = nullptr;
  size_t least = std::max<size_t>(2, name.size() / 3) + 1;
  size_t spent = 0;
  for (const std::string& candidate : candidates) {
    spent += name.size() * candidate.size();
    if (spent > kSearchBudget) break;
    // A wrapper's prefix is one mistake, however long it is.
    const bool prefixed = absl::EndsWith(name, "." + candidate) || absl::EndsWith(candidate, "." + name);
    const size_t distance = prefixed ? 0 : EditDistance(name, candidate);
    if (distance < least) {
      least = distance;
      best = &candidate;
    }
  }
  return best == nullptr ? "" : absl::StrCat(" Did you mean ", *best, "?");
}

}  // namespace weightsync
