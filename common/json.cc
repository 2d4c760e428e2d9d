#include "common/json.h"

#include <set>
#include <vector>

#include "absl/strings/escaping.h"
#include "common/status.h"
#include "common/text.h"

namespace weightsync {
namespace {

using Json = nlohmann::json;

constexpr int kMaxDepth = 32;

}  // namespace

absl::StatusOr<Json> ParseJson(const std::string& text, const std::string& what, size_t max_bytes) {
  if (text.size() > max_bytes)
    return SpecError(what, " is larger than its limit, ", HumanBytes(max_bytes), ".");
  // The parser would take it for the end, and pass over all that follows.
  if (const size_t nul = text.find('\0'); nul != std::string::npos)
    return SpecError(what, " is not valid JSON: it has a NUL byte at offset ", nul, ".");
  std::vector<std::set<std::string>> keys;
  const auto check = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > kMaxDepth)
      throw std::length_error(absl::StrCat("is nested more than ", kMaxDepth, " levels deep."));
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key && !keys.back().insert(value.get<std::string>()).second) {
      throw std::invalid_argument("repeats the key " + Quoted(value.get<std::string>()) + ".");
    }
    return true;
  };
  try {
    return Json::parse(text, check);
  } catch (const Json::exception& error) {
    const std::string message = error.what();
    return SpecError(what,
                     " is not valid JSON:", absl::CHexEscape(message.substr(message.find(']') + 1, 300)));
  } catch (const std::logic_error& error) {
    return SpecError(what, " ", error.what());
  }
}

}  // namespace weightsync
