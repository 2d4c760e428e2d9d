// Which changes of status are Events. A new version is not: there would be one every few seconds.

#include "absl/strings/match.h"
#include "operator/reconcile/scene.h"

namespace weightsync {
namespace {

// How every sync starts, and no cause for alarm.
bool IsWaiting(const std::string& reason) {
  return absl::StartsWith(reason, "Waiting") || absl::StrContains(reason, "Pods") ||
         reason == "ReplicasBehind";
}

}  // namespace

std::vector<Event> EventsBetween(const kube::Json& before, const kube::Json& after) {
  using kube::TextAt;
  std::vector<Event> events;
  const auto add = [&](bool warning, const std::string& reason, const std::string& note) {
    if (reason != "Configuring" && std::ranges::find(events, reason, &Event::reason) == events.end())
      events.push_back({warning, reason, note});
  };
  const auto changed = [&](const char* type, const char* to) {
    const kube::Json& was = FindCondition(before, type);
    const kube::Json& is = FindCondition(after, type);
    return TextAt(is, "status") == to &&
           (TextAt(was, "status") != to || TextAt(was, "reason") != TextAt(is, "reason"));
  };
  const auto field = [&](const char* type, const char* name) {
    return TextAt(FindCondition(after, type), name);
  };

  const std::string from = TextAt(before, "coordinator", "node");
  if (const std::string to = TextAt(after, "coordinator", "node"); !to.empty() && to != from) {
    add(!from.empty(), from.empty() ? "CoordinatorChosen" : "CoordinatorMoved",
        "the agent on node " + to + " coordinates" +
            (from.empty() ? "." : ", in place of the one on " + from + "."));
  }
  if (changed("Degraded", "True")) add(true, field("Degraded", "reason"), field("Degraded", "message"));
  if (changed("Ready", "False"))
    add(!IsWaiting(field("Ready", "reason")), field("Ready", "reason"), field("Ready", "message"));
  if (changed("Ready", "True")) add(false, "Ready", field("Ready", "message"));
  if (changed("Degraded", "False") && TextAt(FindCondition(before, "Degraded"), "status") == "True")
    add(false, "Recovered", "nothing holds versions up any more.");
  if (changed("MemoryPressure", "True")) add(true, "MemoryPressure", field("MemoryPressure", "message"));
  if (changed("GpuFallback", "True")) add(true, "GpuFallback", field("GpuFallback", "message"));
  // Buffers under DDP differ as a matter of course.
  if (changed("CopiesDiffer", "True")) add(false, "CopiesDiffer", field("CopiesDiffer", "message"));
  if (changed("DetectorFallback", "True"))
    add(true, "DetectorFallback", field("DetectorFallback", "message"));
  if (changed("Verified", "False")) add(true, "VerificationFailed", field("Verified", "message"));
  if (kube::NumberAt(after, "repairs") > kube::NumberAt(before, "repairs")) {
    const bool last = TextAt(after, "lastCheck", "result") == "Repaired";
    add(true, "Repaired",
        last ? "in replica " + TextAt(after, "lastCheck", "replica") + ", " +
                   TextAt(after, "lastCheck", "message")
             : "a piece failed verification, and was sent again.");
  }
  // Periodic audits that keep passing are no news.
  const auto audit = [](const kube::Json& status, const char* name) {
    return TextAt(status, "lastAudit", name);
  };
  if (const std::string result = audit(after, "result");
      result != audit(before, "result") ||
      (result == "Failed" && audit(after, "replica") != audit(before, "replica"))) {
    add(result != "Passed", "Audit" + result,
        result == "Passed" ? "replica " + audit(after, "replica") + " passed its audit."
                           : audit(after, "message"));
  }
  return events;
}

}  // namespace weightsync
