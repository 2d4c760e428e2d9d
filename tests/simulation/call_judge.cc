#include "tests/simulation/call_judge.h"

#include "absl/strings/match.h"
#include "tests/simulation/trace.h"

namespace weightsync::simulation {
namespace {

// A call may wait to join, for the other ranks, for its round, for an audit and for its last copies.
constexpr Duration kLongestCall = 6 * kTimeout;

bool NamesSomeone(absl::string_view message) {
  return std::ranges::any_of(
      std::array{"rank ", "ranks ", "replica ", "group ", "agent at ", "coordinator at "},
      [&](const char* who) { return absl::StrContains(message, who); });
}

}  // namespace

pb::Call CallOf(pb::Call::Kind kind, uint64_t version) {
  pb::Call call;
  call.set_kind(kind);
  call.set_version(version);
  return call;
}

absl::StatusOr<pb::Report> CallJudge::Call(const pb::Call& call, Time stop) {
  const Time start = Now();
  if (tracing) Note("calls ", pb::Call::Kind_Name(call.kind()), " ", call.ShortDebugString());
  absl::StatusOr<pb::Report> report = client_.Call(call, stop);
  const absl::Status& status = report.status();
  if (tracing && status.ok()) report->clear_seconds();
  if (tracing) Note(status.ok() ? "gets " + report->ShortDebugString() : "raises " + status.ToString());
  Require(frozen_until_() > start || (!client_.gave_up() && Now() - start <= kLongestCall),
          "a call outlasted its deadline.");
  Require(!absl::IsDeadlineExceeded(status) || NamesSomeone(status.message()),
          "a timeout does not say who was awaited: ", status.message());
  const std::string said = status.ok() ? report->reason() : std::string(status.message());
  Reach(kGaveUpOnReplica,
        absl::StrContains(said, " did not take ") || absl::StrContains(said, " did not reach "));
  Reach(kBudgetError, absl::IsResourceExhausted(status));
  return report;
}

bool CallJudge::FaultsAreIsolated() const {
  const Spec& spec = observed_.spec;
  return observed_.only_engine_faults && spec.mode == Spec::Mode::kDelta &&
         spec.detector == Spec::Detector::kSnapshot && !observed_.lora();
}

void CallJudge::Accept(const pb::Report& report, Time start) {
  const auto is_it = [&](const auto& commit) {
    return commit.first.first == report.version() && commit.second.record.step() == report.step();
  };
  Require(std::ranges::any_of(observed_.commits, is_it), "version ", report.version(), " of step ",
          report.step(), " was reported, and never committed.");
  Require(report.mode() != "full" || observed_.spec.mode == Spec::Mode::kFull || observed_.spec_changed ||
              !report.reason().empty(),
          "version ", report.version(), " went whole, and the report gives no reason.");
  version_ = report.version();
  version_asked_ = start;
}

}  // namespace weightsync::simulation
