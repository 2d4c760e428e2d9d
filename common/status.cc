#include "common/status.h"

#include <system_error>
#include <utility>

namespace weightsync {
namespace {

constexpr std::pair<pb::Failure::Kind, absl::StatusCode> kKinds[] = {
    {pb::Failure::SPEC, absl::StatusCode::kInvalidArgument},
    {pb::Failure::LAYOUT, absl::StatusCode::kFailedPrecondition},
    {pb::Failure::CHECK, absl::StatusCode::kDataLoss},
    {pb::Failure::BUDGET, absl::StatusCode::kResourceExhausted},
    {pb::Failure::TIMEOUT, absl::StatusCode::kDeadlineExceeded},
    {pb::Failure::SUPERSEDED, absl::StatusCode::kAborted},
};

}  // namespace

absl::Status Prefixed(const std::string& context, const absl::Status& status) {
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

std::string ErrnoText(int number) { return std::generic_category().message(number); }

pb::Failure ToFailure(const absl::Status& status) {
  pb::Failure failure;
  for (const auto& [kind, code] : kKinds) {
    if (code == status.code()) failure.set_kind(kind);
  }
  failure.set_message(std::string(status.message()));
  return failure;
}

absl::Status FromFailure(const pb::Failure& failure) {
  for (const auto& [kind, code] : kKinds) {
    if (kind == failure.kind()) return {code, failure.message()};
  }
  return Unavailable(failure.message());
}

}  // namespace weightsync
