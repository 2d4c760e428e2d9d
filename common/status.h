#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "window.pb.h"

#define RETURN_IF_ERROR(expression)                           \
  do {                                                        \
    if (absl::Status failed_ = (expression); !failed_.ok()) { \
      return failed_;                                         \
    }                                                         \
  } while (false)

// Declares or assigns `target` from a StatusOr. It is several statements, so it needs braces under an `if`.
#define ASSIGN_OR_RETURN(target, ...) \
  ASSIGN_OR_RETURN_VIA(WEIGHTSYNC_PASTE(result_, __LINE__), target, __VA_ARGS__)
#define WEIGHTSYNC_PASTE(first, second) WEIGHTSYNC_PASTE_NOW(first, second)
#define WEIGHTSYNC_PASTE_NOW(first, second) first##second
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSIGN_OR_RETURN_VIA(result, target, ...) \
  auto result = (__VA_ARGS__);                    \
  if (!result.ok()) return result.status();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

namespace weightsync {

// One status code for each of the client's error classes.

template <typename... Parts>
absl::Status SpecError(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status LayoutError(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status CheckError(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status BudgetError(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status Timeout(const Parts&... parts) {
  return absl::DeadlineExceededError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status Unavailable(const Parts&... parts) {
  return absl::UnavailableError(absl::StrCat(parts...));
}
template <typename... Parts>
absl::Status Superseded(const Parts&... parts) {
  return absl::AbortedError(absl::StrCat(parts...));
}

// The same kind of error, with `context` in front of its message.
absl::Status Prefixed(const std::string& context, const absl::Status& status);

// The text of an errno value.
std::string ErrnoText(int number);

pb::Failure ToFailure(const absl::Status& status);
absl::Status FromFailure(const pb::Failure& failure);

}  // namespace weightsync
