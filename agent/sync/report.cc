#include "agent/sync/report.h"

#include "absl/strings/ascii.h"
#include "agent/window/timeline.h"
#include "common/text.h"

namespace weightsync {
namespace {

pb::Report Begin(const pb::Outcome& outcome, const Stopwatch& stopwatch, int64_t wire_bytes) {
  pb::Report report;
  report.set_version(outcome.version());
  if (outcome.has_step()) report.set_step(outcome.step());
  report.set_verified("no");
  report.set_wire_bytes(wire_bytes);
  report.mutable_seconds()->insert(stopwatch.seconds().begin(), stopwatch.seconds().end());
  for (const auto& [stage, begin, end] : stopwatch.laps())
    *report.add_spans() = SpanOf("stages", stage, begin, end);
  return report;
}

void Explain(pb::Report& report, const std::string& reason) {
  absl::StrAppend(report.mutable_reason(), report.reason().empty() || reason.empty() ? "" : " ", reason);
}

void CountFallback(Stats& stats, const char* reason) {
  stats.Count(metric::kFallbacks, {{"reason", reason}});
}

void ReportMishaps(const Mishaps& mishaps, pb::Report& report, Stats& stats) {
  if (mishaps.damaged_frames > 0) {
    Explain(report, Counted(mishaps.damaged_frames, "piece") + " came damaged, and had to be fetched again.");
    CountFallback(stats, "damaged_frame");
  }
  if (!mishaps.bypassed.empty()) {
    Explain(report, Clipped(mishaps.bypassed, kMaxCause));
    CountFallback(stats, "relay");
  }
  if (!mishaps.unshared.empty()) {
    Explain(report, "The node could not keep its pieces for other ranks: " + mishaps.unshared);
    CountFallback(stats, "budget");
  }
}

}  // namespace

std::string RescueNote(const Tally& tally) {
  if (tally.rescued_pieces == 0) return "";
  return absl::StrCat("No node held ", Counted(tally.rescued_pieces, "piece"),
                      ", which came from the engine's own copy and had the trainer's fingerprints.");
}

pb::Report PublishReport(const pb::Outcome& outcome, const Published& published, const Stopwatch& stopwatch,
                         Stats& stats) {
  pb::Report report = Begin(outcome, stopwatch, published.done.wire_bytes());
  report.set_mode(outcome.delta() ? "delta" : "full");
  report.set_elements(published.elements);
  if (outcome.delta() && published.done.undiffed() == 0) {
    report.set_changed(published.changed);
    stats.Count(metric::kCompared, {}, static_cast<double>(published.done.diffed()));
    stats.Count(metric::kChanged, {}, static_cast<double>(published.changed));
  }
  Explain(report, outcome.reason());
  Explain(report, outcome.note());
  if (published.done.fast_link() > 0) CountFallback(stats, "fast_link");
  if (!published.done.unmarked().empty()) CountFallback(stats, "unmarked");
  if (!published.refusal.empty()) Explain(report, "Some pieces go whole: " + published.refusal);
  if (!published.refusal.empty() || !published.done.unkept().empty() || !published.done.base_unkept().empty())
    CountFallback(stats, "budget");
  return report;
}

pb::Report UpdateReport(const pb::Outcome& outcome, const Tally& tally, const Spec& spec,
                        const char* verified, Stats& stats) {
  pb::Report report = Begin(outcome, tally.stopwatch, tally.wire_bytes);
  report.set_mode(tally.whole_bytes > tally.delta_bytes ? "full" : tally.delta_bytes > 0 ? "delta" : "none");
  report.set_verified(verified);
  if (outcome.version() == 0) Explain(report, "no version has been published.");
  if (outcome.kept())
    Explain(report, "The replica keeps this version, as the agents have none until the next publish.");
  if (tally.whole_pieces > 0 &&
      (!outcome.delta() || (spec.detector == Spec::Detector::kAdamW && !outcome.reason().empty()))) {
    Explain(report, outcome.reason());
  } else if (tally.whole_pieces > 0 && spec.mode == Spec::Mode::kDelta) {
    Explain(report, Counted(tally.whole_pieces, "piece") +
                        " came whole, as no delta leads from what the engine held.");
    CountFallback(stats, "no_base");
  }
  if (outcome.fast_link() && tally.delta_bytes > 0) Explain(report, outcome.reason());
  if (tally.repaired > 0) {
    report.set_repaired(tally.repaired);
    Explain(report, absl::StrCat("repaired ", Counted(tally.repaired, "piece"),
                                 " that failed verification, the first being ", tally.first_repaired, "."));
    CountFallback(stats, "repair");
    stats.Count(metric::kRepairs, {}, static_cast<double>(tally.repaired));
  }
  if (tally.woken_pieces > 0)
    Explain(report, Counted(tally.woken_pieces, "piece") + " came whole after the offload.");
  if (!tally.base_refusal.empty()) {
    Explain(report, "The node keeps no base: " + tally.base_refusal);
    CountFallback(stats, "budget");
  }
  if (tally.reset_pieces > 0) {
    Explain(report, Counted(tally.reset_pieces, "piece") + " came whole after the checker's reset.");
  }
  if (!tally.detour.empty()) {
    Explain(report, Clipped(tally.detour, kMaxCause));
    if (!IsUntrustedFabric(tally.detour)) CountFallback(stats, "host_transport");
  }
  if (tally.mishaps.bypassed.empty()) Explain(report, tally.silent_feeder);
  ReportMishaps(tally.mishaps, report, stats);
  if (tally.rescued_pieces > 0) CountFallback(stats, "no_source");
  Explain(report, outcome.audit_message().empty() ? RescueNote(tally) : outcome.audit_message());
  Explain(report, outcome.note());
  if (tally.base_unchecked)
    Explain(report,
            "The engine's frozen base was not checked against the trainer's, as the target is empty.");
  return report;
}

void ReportAttachment(const Attachment& attachment, pb::Report& report, Stats& stats) {
  report.set_on_device(attachment.has_window());
  for (const auto& [reason, note] :
       {std::pair("torch_executor", attachment.ExecutorNote()),
        std::pair("host_window", attachment.WindowNote()), std::pair("unpinned", attachment.PinningNote())}) {
    Explain(report, note);
    if (!note.empty()) CountFallback(stats, reason);
  }
}

void ReportUnsaved(const std::string& cause, pb::Report& report) {
  if (!cause.empty())
    Explain(report,
            "Version numbers may be used again after a restart, until the agent's --state-dir is mended: " +
                cause);
}

void CountChecks(const pb::Call& call, const absl::StatusOr<pb::Report>& report,
                 const std::optional<pb::CheckReport>& check, Stats& stats) {
  const auto count = [&](const char* kind, const std::string& result) {
    stats.Count(metric::kChecks, {{"kind", kind}, {"result", result}});
  };
  const bool update = call.kind() == pb::Call::UPDATE;
  if (check && !check->result().empty()) count(update ? "audit" : "compare", check->result());
  if (report.ok() && update && report->verified() != "no") {
    count("verify", report->repaired() > 0 ? "repaired" : "passed");
  } else if (absl::IsDataLoss(report.status()) && !check && (update || call.kind() == pb::Call::PUBLISH)) {
    count(update ? "verify" : "finite", "failed");
  }
}

void CountCall(const pb::Call& call, const absl::StatusOr<pb::Report>& report, Stats& stats) {
  if (call.kind() != pb::Call::PUBLISH && call.kind() != pb::Call::UPDATE && call.kind() != pb::Call::OFFLOAD)
    return;
  const std::string name = absl::AsciiStrToLower(pb::Call::Kind_Name(call.kind()));
  stats.Count(metric::kCalls, {{"call", name}, {"result", report.ok() ? report->mode() : "failed"}});
  if (!report.ok()) return;
  if (report->wire_bytes() > 0 && call.kind() != pb::Call::OFFLOAD) {
    stats.Count(metric::kWireBytes, {{"call", name}, {"mode", report->mode() == "full" ? "full" : "delta"}},
                static_cast<double>(report->wire_bytes()));
  }
  for (const auto& [stage, seconds] : report->seconds()) {
    stats.Count(metric::kStageSeconds, {{"call", name}, {"stage", stage}}, seconds);
  }
}

}  // namespace weightsync
