#include "agent/sync/auditor.h"

#include <malloc.h>

#include <algorithm>

#include "agent/checker/findings.h"
#include "agent/checker/scramble.h"

namespace weightsync {
namespace {

bool Unsynced(const Subject& subject) { return !subject.synced; }

bool Scrambles(const Subject& subject) { return subject.scramble; }

constexpr char kNothingInScope[] =
    " has nothing to check: spec.checker.scope is Adapter, and it holds no adapter in place.";

}  // namespace

absl::StatusOr<Inventory> Auditor::List(const Visit& visit, bool adapter_only) {
  return ListInventory(port_, sink_, visit, adapter_only ? Purpose::kCheckAdapter : Purpose::kCheckAll);
}

absl::StatusOr<Auditor::Held> Auditor::Take(const Inventory& inventory, const Visit& visit, bool audits) {
  absl::StatusOr<std::shared_ptr<const Snapshot>> snapshot = Snapshot::Take(
      account_, Tag::kChecker, "the snapshot of " + port_.name, inventory, port_.pump, visit.wait);
  if (!snapshot.ok()) return snapshot.status();
  // Even one that nobody compares must not last for the whole run.
  return Held{*std::move(snapshot),
              Clock::now() + std::max(visit.spec.keep_failed_snapshot, visit.spec.timeout), audits};
}

absl::Status Auditor::Scramble(const Inventory& inventory, const Visit& visit) {
  sink_.Forget();
  return Snapshot::Stream(
      rescue_.snapshot->Locate(inventory, Scrambles), port_.pump, visit.wait,
      [](const Snapshot::Chunk& chunk, Region region) {
        return Step{.op = list::Op::kWrite, .region = std::move(region), .fill = [chunk](std::byte* slot) {
                      Scrambler(chunk.entry.subject.shard())
                          .Write(slot, chunk.data(), chunk.first, chunk.box.elements());
                      return absl::OkStatus();
                    }};
      });
}

absl::Status Auditor::Restore(const Snapshot& snapshot, const Visit& visit, bool (*wanted)(const Subject&)) {
  const absl::StatusOr<Inventory> inventory = List(visit, /*adapter_only=*/false);
  if (!inventory.ok()) return inventory.status();
  Snapshot::Places places = snapshot.Locate(*inventory, wanted);
  std::erase_if(places, [](const auto& place) { return !place.first->subject.scramble; });
  sink_.Forget();
  return Snapshot::Write(places, port_.pump, visit.wait);
}

absl::Status Auditor::DropRescue(const Visit& visit) {
  RETURN_IF_ERROR(KeepSpare(port_, {}, visit.wait));
  rescue_ = {};
  on_trial_ = false;
  return absl::OkStatus();
}

absl::Status Auditor::Note(const Visit& visit, bool overwritten, const std::string& doubt) {
  pb::Hook hook;
  hook.set_overwritten(overwritten);
  hook.set_doubt(doubt);
  return port_.pump->RunHook(pb::Hook::NOTE, visit.wait, hook).status();
}

absl::StatusOr<std::vector<Difference>> Auditor::Differences(const Snapshot& snapshot,
                                                             const Inventory& inventory, const Visit& visit) {
  // The sync that came before has left its frames' memory in the heap, and a check should leave nothing.
  malloc_trim(0);
  return Compare(snapshot, inventory, kernels_, port_.pump, visit.wait);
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
  on_trial_ &= now < kept_.until;
  if (now < kept_.until) return;
  kept_ = {};
  kept_expired_ = true;
}

// The user's calls

absl::Status Auditor::Run(pb::Call::Kind kind, const Visit& visit,
                          const std::function<absl::Status()>& withdraw) {
  if (kind == pb::Call::SNAPSHOT || kind == pb::Call::RESET) {
    const absl::StatusOr<Inventory> inventory = List(visit, visit.spec.audits_adapter_only());
    if (!inventory.ok()) return inventory.status();
    if (visit.spec.audits_adapter_only() && inventory->subjects.empty() && inventory->skipped.empty())
      return SpecError(port_.name, kNothingInScope);
    return kind == pb::Call::SNAPSHOT ? TakeKept(*inventory, visit) : Reset(*inventory, visit, withdraw);
  }
  const std::shared_ptr<const Snapshot> snapshot =
      kept_.snapshot == nullptr && kind == pb::Call::RESTORE ? rescue_.snapshot : kept_.snapshot;
  if (snapshot == nullptr) {
    return CheckError(port_.name, " has no snapshot",
                      kept_expired_
                          ? ": the last was released after spec.checker.keepFailedSnapshot."
                          : ". Call checker.snapshot() first; a comparison that passes releases it.");
  }
  if (kind == pb::Call::COMPARE) return CompareKept(visit);
  report_ = CoverageReport(*snapshot, {});
  if (kind == pb::Call::SAVE) return Save(visit);
  RETURN_IF_ERROR(withdraw());
  RETURN_IF_ERROR(Restore(*snapshot, visit));
  kept_ = {};
  return DropRescue(visit);
}

absl::Status Auditor::TakeKept(const Inventory& inventory, const Visit& visit) {
  if (rescue_.snapshot != nullptr) {
    const auto differences = Differences(*rescue_.snapshot, inventory, visit);
    if (!differences.ok()) return differences.status();
    for (const auto& [subject, mismatch] : *differences) {
      if (mismatch.cause() != pb::Mismatch::SCRAMBLED) continue;
      return SpecError(port_.name, " is still scrambled in ", mismatch.tensor(),
                       ". Call restore() or update(), and ", "then take the snapshot before the reset.");
    }
    RETURN_IF_ERROR(DropRescue(visit));
  }
  kept_ = {};  // First, so that the node need not hold two.
  kept_expired_ = false;
  absl::StatusOr<Held> held = Take(inventory, visit, /*audits=*/false);
  if (!held.ok()) return held.status();
  kept_ = *std::move(held);
  kept_is_current_ = true;
  report_ = CoverageReport(*kept_.snapshot, inventory);
  return absl::OkStatus();
}

absl::Status Auditor::Reset(const Inventory& inventory, const Visit& visit,
                            const std::function<absl::Status()>& withdraw) {
  const bool current = kept_.snapshot != nullptr && kept_is_current_;
  absl::StatusOr<Held> held = rescue_.snapshot != nullptr ? rescue_
                              : current                   ? kept_
                                                          : Take(inventory, visit, /*audits=*/false);
  if (!held.ok()) return held.status();
  RETURN_IF_ERROR(withdraw());
  if (rescue_.snapshot == nullptr) RETURN_IF_ERROR(KeepSpare(port_, inventory, visit.wait));
  rescue_ = *std::move(held);
  on_trial_ = current;
  report_ = CoverageReport(*rescue_.snapshot, inventory);
  return Scramble(inventory, visit);
}

absl::Status Auditor::CompareKept(const Visit& visit) {
  const std::shared_ptr<const Snapshot> snapshot = kept_.snapshot;
  const absl::StatusOr<Inventory> inventory = List(visit, visit.spec.audits_adapter_only());
  if (!inventory.ok()) return inventory.status();
  const auto differences = Differences(*snapshot, *inventory, visit);
  if (!differences.ok()) return differences.status();
  report_ = CoverageReport(*snapshot, *inventory);
  report_->set_result(differences->empty() ? "passed" : "failed");
  if (differences->empty()) {
    kept_ = {};
    return rescue_.audits ? absl::OkStatus() : DropRescue(visit);
  }
  on_trial_ = false;
  Record(*differences);
  kept_.until = Clock::now() + visit.spec.keep_failed_snapshot;
  if (rescue_.snapshot == snapshot) rescue_.until = kept_.until;
  return CheckError("in ", port_.name, ", ", DescribeDifferences(*differences, "the snapshot"));
}

absl::Status Auditor::Save(const Visit& visit) {
  pb::Hook hook;
  Snapshot::Places places;
  for (const Snapshot::Entry& entry : kept_.snapshot->entries()) {
    for (const Shard& shard : entry.subject.names) {
      *hook.mutable_layout()->add_shards() = shard.ToMessage();
      places.emplace_back(&entry, places.size());
    }
  }
  RETURN_IF_ERROR(port_.pump->RunHook(pb::Hook::OPEN_FILE, visit.wait, std::move(hook)).status());
  return Snapshot::Write(places, port_.pump, visit.wait);
}

// Updates

absl::StatusOr<bool> Auditor::BeforeWrite(bool spare, const Visit& visit) {
  kept_is_current_ = false;
  if (needs_healing()) {
    const bool own_load = rescue_.own_load;
    RETURN_IF_ERROR(Heal(visit));
    return own_load;
  }
  if (!spare || on_trial_ || std::exchange(mended_, true)) return false;
  RETURN_IF_ERROR(rescue_.snapshot != nullptr ? Restore(*rescue_.snapshot, visit, Unsynced)
                                              : port_.pump->RunHook(pb::Hook::RECOVER, visit.wait).status());
  RETURN_IF_ERROR(KeepSpare(port_, {}, visit.wait));
  return false;
}

absl::Status Auditor::Heal(const Visit& visit) {
  RETURN_IF_ERROR(Restore(*rescue_.snapshot, visit));
  if (rescue_.own_load) RETURN_IF_ERROR(Note(visit, /*overwritten=*/false));
  mended_ = true;
  return DropRescue(visit);
}

absl::Status Auditor::Begin(const pb::Audit& audit, bool own_load, const Visit& visit) {
  if (audit_) {  // Its round had stalled, and goes on with a newer version.
    audit_->set_untrained(audit.untrained());
    return absl::OkStatus();
  }
  audit_ = audit;
  if (!report_) report_.emplace();
  if (rescue_.snapshot != nullptr) {
    skipped_ = port_.name + " was reset by hand.";
    return absl::OkStatus();
  }
  const absl::StatusOr<Inventory> inventory = List(visit, audit.adapter_only());
  if (!inventory.ok()) return inventory.status();
  if (inventory->subjects.empty()) {
    const bool unplaced = audit.adapter_only() && inventory->skipped.empty();
    if (!port_.layout->shards.empty())
      skipped_ = port_.name + (unplaced ? kNothingInScope : " has no tensor that is not skipped.");
    return absl::OkStatus();
  }

  if (kept_.audits) kept_ = {};
  absl::StatusOr<Held> held = Take(*inventory, visit, /*audits=*/true);
  // A running job goes on without its audit. One that asked for proof before it starts does not start.
  if (absl::IsResourceExhausted(held.status()) && audit.kind() != pb::Audit::STARTUP) {
    skipped_ = std::string(held.status().message());
    return absl::OkStatus();
  }
  if (!held.ok()) return held.status();
  rescue_ = *std::move(held);
  rescue_.own_load = own_load;
  RETURN_IF_ERROR(KeepSpare(port_, *inventory, visit.wait));
  if (own_load) RETURN_IF_ERROR(Note(visit, /*overwritten=*/true));
  return Scramble(*inventory, visit);
}

absl::StatusOr<pb::Finding> Auditor::Conclude(const Visit& visit) {
  const pb::Audit audit = std::exchange(audit_, std::nullopt).value_or(pb::Audit());
  pb::Finding finding;
  if (!needs_healing()) {
    finding.set_kind(skipped_.empty() ? pb::Finding::MATCHED : pb::Finding::SKIPPED);
    finding.set_message(std::exchange(skipped_, ""));
    return finding;
  }
  const std::shared_ptr<const Snapshot> snapshot = rescue_.snapshot;
  const bool own_load = rescue_.own_load;
  const absl::StatusOr<Inventory> inventory = List(visit, audit.adapter_only());
  if (!inventory.ok()) return inventory.status();
  auto differences = Differences(*snapshot, *inventory, visit);
  if (!differences.ok()) return differences.status();
  // A counter that has gone from 0 to 1 only looks scrambled. In place, it has just been verified. Behind a
  // loader, the audit that follows one of the engine's own load will tell.
  for (auto& [subject, mismatch] : *differences) {
    const bool vouched =
        !port_.IsLoaders(subject->shard()) || (own_load && !IsPlainFloat(subject->shard().dtype));
    if (subject->synced && vouched && mismatch.cause() == pb::Mismatch::SCRAMBLED) mismatch.clear_cause();
  }
  // What a first audit of this update found stays in the report.
  pb::CheckReport earlier = report_.value_or(pb::CheckReport());
  report_ = CoverageReport(*snapshot, *inventory);
  report_->mutable_mismatches()->Swap(earlier.mutable_mismatches());
  Record(*differences);

  bool scrambled = false;
  bool misplaced = false;
  for (const auto& [subject, mismatch] : *differences) {
    scrambled |= mismatch.cause() == pb::Mismatch::SCRAMBLED;
    // Each side initialises an adapter for itself, so at step 0 only the base must be equal.
    misplaced |= own_load && subject->synced &&
                 (mismatch.cause() == pb::Mismatch::SWAPPED || mismatch.cause() == pb::Mismatch::TRANSPOSED ||
                  (audit.untrained() && !subject->trained) || !audit.misplaced().empty());
  }
  if (!differences->empty()) {
    finding.set_kind(scrambled || misplaced || audit.last() ? pb::Finding::FAILED : pb::Finding::DIFFERED);
    finding.set_message(absl::StrCat(
        "in ", port_.name, ", ",
        DescribeDifferences(*differences, own_load ? "the engine's own load" : "the audit's snapshot")));
  }
  const bool unexplained = misplaced && differences->front().mismatch.cause() == pb::Mismatch::UNKNOWN;
  if (unexplained && !audit.misplaced().empty()) {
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
          Note(visit, /*overwritten=*/true,
               "the start-up audit failed, so this Subscriber takes no updates: " + finding.message()));
    }
    if (kept_.snapshot == nullptr) kept_ = {snapshot, Clock::now() + visit.spec.keep_failed_snapshot, true};
    RETURN_IF_ERROR(Heal(visit));
  } else {
    if (own_load && differences->empty()) RETURN_IF_ERROR(Note(visit, /*overwritten=*/false));
    RETURN_IF_ERROR(DropRescue(visit));
  }
  return finding;
}

void Auditor::EndUpdate(bool succeeded) {
  audit_.reset();
  skipped_.clear();
  mended_ = false;
  if (succeeded && !std::exchange(on_trial_, false)) rescue_ = {};
}

}  // namespace weightsync
