#pragma once

#include "agent/coordinator/plans.h"

namespace weightsync::coordinator {

// How much longer the coordinator waits than the ranks it directs, and they than it in turn, so that
// the error that surfaces is the one nearest the cause.
inline constexpr std::chrono::milliseconds kGrace(500);

// Goes before the ledger's refusal, in an error that it has caused.
inline constexpr char kShortOfMemory[] = " A trainer's node is short of memory: ";

struct Commit {
  uint64_t version() const { return record.version(); }
  bool has_frozen() const { return record.plan().lora() == pb::Hook::Prepare::ADAPTER; }
  bool from_marks() const { return record.plan().changes() == pb::PublishPlan::ADAMW; }
  pb::Outcome ToOutcome() const {
    pb::Outcome outcome;
    outcome.set_version(version());
    if (record.has_step()) outcome.set_step(record.step());
    outcome.set_delta(record.delta());
    *outcome.mutable_reason() = record.reason();
    outcome.add_notes(record.copies_differ());
    return outcome;
  }

  pb::CommitRecord record;
  std::shared_ptr<Plans> plans;
  Time at;
};

// What the trainer's state machine shows the replicas'.
struct SyncState {
  uint64_t committed() const { return commit ? commit->version() : 0; }
  // Those of the next version if they are known, or else of the last. Null if there are neither.
  Plans* plans() const {
    return upcoming != nullptr ? upcoming.get() : commit ? commit->plans.get() : nullptr;
  }

  Spec spec;
  // Differs for each coordinator, so that a rank drops what it knew of another one's versions.
  uint64_t incarnation;
  std::optional<Commit> commit;
  // For the ranks that the trainer has now, if it has all of them.
  std::shared_ptr<Plans> upcoming;
  // Rises whenever pieces may have become obtainable.
  uint64_t source_changes = 0;
  // An earlier coordinator's commit may be taken up in a moment.
  bool recovering = false;
  uint64_t unshared_key = 0;      // See pb::CommitRecord.
  std::string detector_fallback;  // See pb::Roster.
};

}  // namespace weightsync::coordinator
