#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "absl/time/time.h"

// Reading what the API server sent. A field that is absent, or of another type, reads as empty.
namespace weightsync::kube {

using Json = nlohmann::json;

inline const Json& Absent() {
  static const Json& absent = *new Json;
  return absent;
}

inline const Json& At(const Json& value) { return value; }

template <typename... Keys>
const Json& At(const Json& object, const char* key, const Keys&... rest) {
  const auto found = object.find(key);
  return found == object.end() ? Absent() : At(*found, rest...);
}

template <typename... Keys>
std::string TextAt(const Json& object, const Keys&... keys) {
  const Json& value = At(object, keys...);
  return value.is_string() ? value.template get<std::string>() : "";
}

template <typename... Keys>
int64_t NumberAt(const Json& object, const Keys&... keys) {
  const Json& value = At(object, keys...);
  return value.is_number_integer() ? value.template get<int64_t>() : 0;
}

// Text that is not JSON gives a value without fields.
inline Json Parsed(std::string_view text) { return Json::parse(text, nullptr, /*allow_exceptions=*/false); }

inline std::string Dumped(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// The API server takes exactly six digits.
inline std::string MicroTime(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", time, absl::UTCTimeZone());
}

}  // namespace weightsync::kube
