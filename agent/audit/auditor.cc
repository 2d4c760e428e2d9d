#include "agent/audit/auditor.h"

#include <malloc.h>

#include <algorithm>

#include "agent/audit/scramble.h"

namespace weightsync::audit {
namespace {

bool Unsynced(const Subject& subject) { return !subject.synced; }

bool Scrambles(const Subject& subject) { return subject.scramble; }

constexpr char kNothingInScope[] =
    " has nothing to check: spec.checker.scope is Adapter, and it holds no adapter in place.";

}  // namespace

absl::StatusOr<Inventory> Auditor::List(const CallContext& call, bool adapter_only) {
  return engine_.List(call.spec, adapter_only ? Purpose::kCheckAdapter : Purpose::kCheckAll, call.wait);
}

absl::StatusOr<Auditor::Held> Auditor::Take(const Inventory& inventory, const CallContext& call, bool audits,
                                            Need need) {
  ASSIGN_OR_RETURN(std::shared_ptr<const Snapshot> snapshot,
                   Snapshot::Take(account_.For(need), Tag::kChecker, "the snapshot of " + memory_.name,
                                  inventory, memory_.pump, call.wait));
  // Even a snapshot that nobody compares must not last for the whole run.
  return Held{std::move(snapshot), Clock::now() + std::max(call.spec.keep_failed_snapshot, call.spec.timeout),
              audits};
}

absl::Status Auditor::Scramble(const Inventory& inventory, const CallContext& call) {
  engine_.verifier.Forget();
  const auto write_scrambled = [](const Snapshot::Chunk& chunk, window::Region region) {
    const auto fill = [chunk](std::byte* slot) {
      Scrambler(chunk.entry.subject.shard()).Write(slot, chunk.data(), chunk.first, chunk.box.elements());
      return absl::OkStatus();
    };
    return Step{.op = list::Op::kWrite, .region = std::move(region), .fill = fill};
  };
  return Snapshot::Stream(rescue_.snapshot->Locate(inventory, Scrambles), memory_.pump, call.wait,
                          write_scrambled);
}

absl::Status Auditor::Restore(const Snapshot& snapshot, const CallContext& call,
                              bool (*wanted)(const Subject&)) {
  ASSIGN_OR_RETURN(const Inventory inventory, List(call, /*adapter_only=*/false));
  Snapshot::Places places = snapshot.Locate(inventory, wanted);
  std::erase_if(places, [](const auto& place) { return !place.first->subject.scramble; });
  engine_.verifier.Forget();
  return Snapshot::Write(places, memory_.pump, call.wait);
}

absl::Status Auditor::DropRescue(const CallContext& call) {
  RETURN_IF_ERROR(engine_.KeepSpare({}, call.wait));
  rescue_ = {};
  on_trial_ = false;
  return absl::OkStatus();
}

absl::Status Auditor::Note(const CallContext& call, bool overwritten, const std::string& fatal_error) {
  pb::Hook hook;
  hook.mutable_note()->set_overwritten(overwritten);
  hook.mutable_note()->set_fatal_error(fatal_error);
  return memory_.RunHook(std::move(hook), call.wait);
}

absl::StatusOr<std::vector<Difference>> Auditor::Differences(const Snapshot& snapshot,
                                                             const Inventory& inventory,
                                                             const CallContext& call) {
  // The sync that came before has left its frames' memory in the heap, and a check should leave nothing.
  malloc_trim(0);
  return Compare(snapshot, inventory, kernels_, memory_.pump, call.wait);
}

void Auditor::Record(const std::vector<Difference>& differences) {
  if (!report_ || differences.empty()) return;
  report_->clear_mismatches();
  for (const Difference& difference : differences) {
    pb::Mismatch& mismatch = *report_->add_mismatches() = difference.mismatch;
    mismatch.set_rank(rank_);
  }
}

void Auditor::Expire() {
  const Time now = Clock::now();
  if (now >= rescue_.until) rescue_ = {};
  on_trial_ &= now < user_snapshot_.until;
  if (now < user_snapshot_.until) return;
  user_snapshot_ = {};
  user_snapshot_expired_ = true;
}

// The user's calls

absl::Status Auditor::Run(pb::Call::Kind kind, const CallContext& call,
                          const std::function<absl::Status()>& withdraw) {
  if (kind == pb::Call::SNAPSHOT || kind == pb::Call::RESET) {
    ASSIGN_OR_RETURN(const Inventory inventory, List(call, call.spec.audits_adapter_only()));
    if (call.spec.audits_adapter_only() && inventory.subjects.empty() && inventory.skipped.empty())
      return SpecError(memory_.name, kNothingInScope);
    return kind == pb::Call::SNAPSHOT ? TakeForUser(inventory, call) : Reset(inventory, call, withdraw);
  }
  const std::shared_ptr<const Snapshot> snapshot =
      user_snapshot_.snapshot == nullptr && kind == pb::Call::RESTORE ? rescue_.snapshot
                                                                      : user_snapshot_.snapshot;
  if (snapshot == nullptr) {
    return CheckError(memory_.name, " has no snapshot",
                      user_snapshot_expired_
                          ? ": the last was released after spec.checker.keepFailedSnapshot."
                          : ". Call checker.snapshot() first; a comparison that passes releases it.");
  }
  if (kind == pb::Call::COMPARE) return CompareForUser(call);
  report_ = CoverageReport(*snapshot, {});
  if (kind == pb::Call::SAVE) return Save(call);
  RETURN_IF_ERROR(withdraw());
  RETURN_IF_ERROR(Restore(*snapshot, call));
  user_snapshot_ = {};
  return DropRescue(call);
}

absl::Status Auditor::TakeForUser(const Inventory& inventory, const CallContext& call) {
  if (rescue_.snapshot != nullptr) {
    ASSIGN_OR_RETURN(const auto differences, Differences(*rescue_.snapshot, inventory, call));
    for (const auto& [subject, mismatch] : differences) {
      if (mismatch.cause() != pb::Mismatch::SCRAMBLED) continue;
      return SpecError(memory_.name, " is still scrambled in ", mismatch.tensor(),
                       ". Call restore() or update(), and then take the snapshot before the reset.");
    }
    RETURN_IF_ERROR(DropRescue(call));
  }
  user_snapshot_ = {};  // First, so that the node need not hold two.
  user_snapshot_expired_ = false;
  ASSIGN_OR_RETURN(user_snapshot_, Take(inventory, call, /*audits=*/false));
  user_snapshot_current_ = true;
  report_ = CoverageReport(*user_snapshot_.snapshot, inventory);
  return absl::OkStatus();
}

absl::Status Auditor::Reset(const Inventory& inventory, const CallContext& call,
                            const std::function<absl::Status()>& withdraw) {
  const bool current = user_snapshot_.snapshot != nullptr && user_snapshot_current_;
  ASSIGN_OR_RETURN(Held held, rescue_.snapshot != nullptr ? rescue_
                              : current                   ? user_snapshot_
                                                          : Take(inventory, call, /*audits=*/false));
  RETURN_IF_ERROR(withdraw());
  if (rescue_.snapshot == nullptr) RETURN_IF_ERROR(engine_.KeepSpare(inventory, call.wait));
  rescue_ = std::move(held);
  on_trial_ = current;
  report_ = CoverageReport(*rescue_.snapshot, inventory);
  return Scramble(inventory, call);
}

absl::Status Auditor::CompareForUser(const CallContext& call) {
  const std::shared_ptr<const Snapshot> snapshot = user_snapshot_.snapshot;
  ASSIGN_OR_RETURN(const Inventory inventory, List(call, call.spec.audits_adapter_only()));
  ASSIGN_OR_RETURN(const auto differences, Differences(*snapshot, inventory, call));
  report_ = CoverageReport(*snapshot, inventory);
  report_->set_result(differences.empty() ? "passed" : "failed");
  if (differences.empty()) {
    user_snapshot_ = {};
    return rescue_.audits ? absl::OkStatus() : DropRescue(call);
  }
  on_trial_ = false;
  Record(differences);
  user_snapshot_.until = Clock::now() + call.spec.keep_failed_snapshot;
  if (rescue_.snapshot == snapshot) rescue_.until = user_snapshot_.until;
  return CheckError("in ", memory_.name, ", ", DescribeDifferences(differences, "the snapshot"));
}

absl::Status Auditor::Save(const CallContext& call) {
  pb::Hook hook = window::HookOf(&pb::Hook::mutable_open_file);
  Snapshot::Places places;
  for (const Snapshot::Entry& entry : user_snapshot_.snapshot->entries()) {
    for (const Shard& shard : entry.subject.names) {
      *hook.mutable_open_file()->add_shards() = shard.ToMessage();
      places.emplace_back(&entry, places.size());
    }
  }
  RETURN_IF_ERROR(memory_.RunHook(std::move(hook), call.wait));
  return Snapshot::Write(places, memory_.pump, call.wait);
}

// Updates

absl::StatusOr<bool> Auditor::BeforeWrite(bool spare, const CallContext& call) {
  user_snapshot_current_ = false;
  if (needs_healing()) {
    const bool own_load = rescue_.own_load;
    RETURN_IF_ERROR(Heal(call));
    return own_load;
  }
  if (!spare || on_trial_ || std::exchange(mended_, true)) return false;
  RETURN_IF_ERROR(rescue_.snapshot != nullptr
                      ? Restore(*rescue_.snapshot, call, Unsynced)
                      : memory_.RunHook(window::HookOf(&pb::Hook::mutable_recover), call.wait));
  RETURN_IF_ERROR(engine_.KeepSpare({}, call.wait));
  return false;
}

absl::Status Auditor::Heal(const CallContext& call) {
  RETURN_IF_ERROR(Restore(*rescue_.snapshot, call));
  if (rescue_.own_load) RETURN_IF_ERROR(Note(call, /*overwritten=*/false));
  mended_ = true;
  return DropRescue(call);
}

absl::Status Auditor::Begin(const pb::Audit& audit, bool own_load, const CallContext& call) {
  if (audit_) {  // The audit has begun: its round stalled, and goes on with a newer version.
    audit_->set_untrained(audit.untrained());
    return absl::OkStatus();
  }
  audit_ = audit;
  if (!report_) report_.emplace();
  if (rescue_.snapshot != nullptr) {
    skipped_ = memory_.name + " was reset by hand.";
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Inventory inventory, List(call, audit.adapter_only()));
  if (inventory.subjects.empty()) {
    const bool unplaced = audit.adapter_only() && inventory.skipped.empty();
    if (!memory_.layout->shards.empty())
      skipped_ = memory_.name + (unplaced ? kNothingInScope : " has no tensor that is not skipped.");
    return absl::OkStatus();
  }

  if (user_snapshot_.audits) user_snapshot_ = {};
  absl::StatusOr<Held> held = Take(inventory, call, /*audits=*/true,
                                   audit.kind() == pb::Audit::STARTUP ? Need::kRequired : Need::kCopy);
  // A running job skips an audit that has no room, but a start-up audit must not be skipped.
  if (absl::IsResourceExhausted(held.status()) && audit.kind() != pb::Audit::STARTUP) {
    skipped_ = std::string(held.status().message());
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(rescue_, std::move(held));
  rescue_.own_load = own_load;
  RETURN_IF_ERROR(engine_.KeepSpare(inventory, call.wait));
  if (own_load) RETURN_IF_ERROR(Note(call, /*overwritten=*/true));
  return Scramble(inventory, call);
}

absl::StatusOr<pb::Finding> Auditor::Conclude(const CallContext& call) {
  const pb::Audit audit = std::exchange(audit_, std::nullopt).value_or(pb::Audit());
  pb::Finding finding;
  if (!needs_healing()) {
    finding.set_kind(skipped_.empty() ? pb::Finding::MATCHED : pb::Finding::SKIPPED);
    finding.set_message(std::exchange(skipped_, ""));
    return finding;
  }
  const std::shared_ptr<const Snapshot> snapshot = rescue_.snapshot;
  const bool own_load = rescue_.own_load;
  ASSIGN_OR_RETURN(const Inventory inventory, List(call, audit.adapter_only()));
  ASSIGN_OR_RETURN(auto differences, Differences(*snapshot, inventory, call));
  // A counter that has gone from 0 to 1 only looks scrambled. In place, it has just been verified. Behind a
  // loader, the audit that follows one of the engine's own load will tell.
  for (auto& [subject, mismatch] : differences) {
    const bool vouched =
        !memory_.IsLoaders(subject->shard()) || (own_load && !plan::IsPlainFloat(subject->shard().dtype));
    if (subject->synced && vouched && mismatch.cause() == pb::Mismatch::SCRAMBLED) mismatch.clear_cause();
  }
  // What a first audit of this update found stays in the report.
  pb::CheckReport earlier = report_.value_or(pb::CheckReport());
  report_ = CoverageReport(*snapshot, inventory);
  report_->mutable_mismatches()->Swap(earlier.mutable_mismatches());
  Record(differences);

  bool scrambled = false;
  bool misplaced = false;
  for (const auto& [subject, mismatch] : differences) {
    scrambled |= mismatch.cause() == pb::Mismatch::SCRAMBLED;
    // Each side initialises an adapter for itself, so at step 0 only the frozen weights must be equal.
    misplaced |= own_load && subject->synced &&
                 (mismatch.cause() == pb::Mismatch::SWAPPED || mismatch.cause() == pb::Mismatch::TRANSPOSED ||
                  (audit.untrained() && !subject->trained) || audit.has_misplaced());
  }
  if (!differences.empty()) {
    finding.set_kind(scrambled || misplaced || audit.last() ? pb::Finding::FAILED : pb::Finding::DIFFERED);
    finding.set_message(absl::StrCat(
        "in ", memory_.name, ", ",
        DescribeDifferences(differences, own_load ? "the engine's own load" : "the audit's snapshot")));
  }
  const bool unexplained = misplaced && differences.front().mismatch.cause() == pb::Mismatch::UNKNOWN;
  if (unexplained && audit.has_misplaced()) {
    absl::StrAppend(finding.mutable_message(), "\nIt seems that ", audit.misplaced());
  } else if (unexplained) {
    absl::StrAppend(finding.mutable_message(),
                    "\nThe trainer published step 0, which says that it has not trained ",
                    "yet, so both sides should have loaded the same checkpoint.");
  }
  if (finding.kind() == pb::Finding::FAILED) {
    // Once the trainer has moved on, a second audit could no longer tell that the shards are wrong.
    if (misplaced) {
      RETURN_IF_ERROR(
          Note(call, /*overwritten=*/true,
               "the start-up audit failed, so this Subscriber takes no updates: " + finding.message()));
    }
    if (user_snapshot_.snapshot == nullptr)
      user_snapshot_ = {snapshot, Clock::now() + call.spec.keep_failed_snapshot, true};
    RETURN_IF_ERROR(Heal(call));
  } else {
    if (own_load && differences.empty()) RETURN_IF_ERROR(Note(call, /*overwritten=*/false));
    RETURN_IF_ERROR(DropRescue(call));
  }
  return finding;
}

void Auditor::EndUpdate(bool succeeded) {
  audit_.reset();
  skipped_.clear();
  mended_ = false;
  if (succeeded && !std::exchange(on_trial_, false)) rescue_ = {};
}

}  // namespace weightsync::audit
