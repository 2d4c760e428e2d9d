#include "agent/update/update_report.h"

#include "common/text.h"

namespace weightsync::update {
namespace {

using Reason = pb::Reason;

void ExplainWholePieces(const pb::Outcome& outcome, const UpdateStats& stats, RankCall& call) {
  const Reason& of_version = outcome.reason();
  for (const auto& [cause, count] : stats.whole_pieces) {
    const std::string came = Counted(count, "piece") + " came whole";
    if (cause != UpdateStats::Cause::kNone) {
      const bool woke = cause == UpdateStats::Cause::kOffload;
      call.Explain(Reason::NOTE, came + (woke ? " after the offload." : " after the checker's reset."));
    } else if (!outcome.delta() ||
               (call.spec().detector == Spec::Detector::kAdamW && !of_version.detail().empty())) {
      call.Explain(Reason::NOTE, of_version.detail());
    } else if (call.spec().mode == Spec::Mode::kDelta) {
      call.Explain(Reason::NO_BASE, came + ", as no delta leads from what the engine held.");
    }
  }
  if (of_version.code() == Reason::FAST_LINK && stats.delta_bytes > 0)
    call.Explain(Reason::NOTE, of_version.detail());
}

void ExplainFetching(const UpdateStats& stats, RankCall& call) {
  const distribute::FetchStats& fetch = stats.fetch;
  if (fetch.fallback)
    call.Explain(fetch.fallback->code(), Clipped(fetch.fallback->detail(), coordinator::kMaxCause));
  if (fetch.damaged_frames > 0)
    call.Explain(Reason::DAMAGED_FRAME,
                 Counted(fetch.damaged_frames, "piece") + " came damaged, and had to be fetched again.");
  if (fetch.passed_over) {
    call.Explain(Reason::RELAY, Clipped(*fetch.passed_over, coordinator::kMaxCause));
  } else if (stats.silent_relay) {
    call.Explain(Reason::NOTE, "The relay at " + *stats.silent_relay + " fell silent, and was passed over.");
  }
  if (!fetch.unshared.ok())
    call.Explain(Reason::BUDGET, absl::StrCat("The node could not keep its pieces for other ranks: ",
                                              fetch.unshared.message()));
}

}  // namespace

pb::Applied::Missing MissingPiece(const std::string& what, const UpdateStats& stats) {
  pb::Applied::Missing missing;
  missing.set_what(what);
  if (const auto& refusal = stats.fetch.refusal)
    missing.set_refusal(Clipped(*refusal, coordinator::kMaxCause));
  return missing;
}

std::string RescueNote(const UpdateStats& stats) {
  if (stats.rescued_pieces == 0) return "";
  return absl::StrCat("No node held ", Counted(stats.rescued_pieces, "piece"),
                      ", which came from the engine's own copy and had the trainer's fingerprints.");
}

pb::Report UpdateReport(const pb::Outcome& outcome, const UpdateStats& stats, RankCall& call) {
  pb::Report report;
  report.set_version(outcome.version());
  if (outcome.has_step()) report.set_step(outcome.step());
  report.set_wire_bytes(stats.wire_bytes);
  report.set_mode(stats.whole_bytes > stats.delta_bytes ? "full" : stats.delta_bytes > 0 ? "delta" : "none");
  report.set_repaired(stats.repaired);
  if (outcome.version() == 0) call.Explain(Reason::NOTE, "no version has been published.");
  if (outcome.kind() == pb::Outcome::PROVED)
    call.Explain(Reason::NOTE,
                 "The replica keeps this version, as the agents have none until the next publish.");
  ExplainWholePieces(outcome, stats, call);
  if (stats.first_repaired) {
    call.Explain(Reason::REPAIR,
                 absl::StrCat("repaired ", Counted(stats.repaired, "piece"),
                              " that failed verification, the first being ", *stats.first_repaired, "."));
  }
  if (!stats.host_copy.ok())
    call.Explain(Reason::BUDGET, absl::StrCat("The node keeps no base: ", stats.host_copy.message()));
  ExplainFetching(stats, call);
  call.Explain(stats.rescued_pieces > 0 ? Reason::NO_SOURCE : Reason::NOTE,
               outcome.audit_message().empty() ? RescueNote(stats) : outcome.audit_message());
  for (const std::string& note : outcome.notes()) call.Explain(Reason::NOTE, note);
  return report;
}

}  // namespace weightsync::update
