#pragma once

#include "agent/sync/attachment.h"
#include "agent/sync/sink.h"
#include "agent/sync/source.h"
#include "agent/sync/stats.h"
#include "common/spec.h"

namespace weightsync {

// What a call's caller is told. A fallback gets its reason here, and is counted here.

// Empty if no piece came from a reset engine's own copy.
std::string RescueNote(const Tally& tally);

pb::Report PublishReport(const pb::Outcome& outcome, const Published& published, const Stopwatch& stopwatch,
                         Stats& stats);

pb::Report UpdateReport(const pb::Outcome& outcome, const Tally& tally, const Spec& spec,
                        const char* verified, Stats& stats);

void ReportAttachment(const Attachment& attachment, pb::Report& report, Stats& stats);

// `cause` is VersionRecord::Unsaved.
void ReportUnsaved(const std::string& cause, pb::Report& report);

void CountChecks(const pb::Call& call, const absl::StatusOr<pb::Report>& report,
                 const std::optional<pb::CheckReport>& check, Stats& stats);

void CountCall(const pb::Call& call, const absl::StatusOr<pb::Report>& report, Stats& stats);

}  // namespace weightsync
