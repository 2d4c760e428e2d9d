#pragma once

#include <memory>
#include <optional>
#include <string>

#include "agent/checker/comparison.h"
#include "agent/sync/sink.h"

namespace weightsync {

// One engine rank's checker: its user's calls, and its part of an audit. It owns the rank's snapshots, so
// none outlives the rank. Used from the rank's thread.
//
// Nothing is scrambled without a copy to come back to. That copy is the source of last resort for pieces,
// and the only one for buffers that no sync carries.
class Auditor {
 public:
  // What a call brings.
  struct Visit {
    const Spec& spec;
    const Wait& wait;
  };

  Auditor(const Account& account, const Port& port, Sink& sink, const Kernels& kernels, uint32_t rank)
      : account_(account), port_(port), sink_(sink), kernels_(kernels), rank_(rank) {}

  // One of the checker's calls. Whatever its result, `report` then describes it.
  absl::Status Run(pb::Call::Kind kind, const Visit& visit);

  // The steps of an update. Only the first and the last two come without an audit.

  // Between before_update and the first write.
  absl::Status BeforeWrite(const Visit& visit);
  // Snapshots and scrambles, unless this audit already has. `fresh` is as in pb::Call.
  absl::Status Begin(const pb::Audit& audit, bool fresh, const Visit& visit);
  bool auditing() const { return audit_.has_value(); }
  // Compares. If that fails, the engine gets its snapshot back.
  absl::StatusOr<pb::Finding> Conclude(const Visit& visit);
  void EndUpdate(bool succeeded);
  // Undoes the scramble of an audit that was cut short.
  absl::Status Heal(const Visit& visit);
  bool needs_healing() const { return rescue_.snapshot != nullptr && rescue_.audits; }

  // Null unless the engine is scrambled.
  const Snapshot* rescue() const { return rescue_.snapshot.get(); }
  // Of the present call, if it has checked anything.
  std::optional<pb::CheckReport>& report() { return report_; }

  // When Expire next has something to do.
  Time expiry() const { return std::min(kept_.until, rescue_.until); }
  void Expire();

 private:
  struct Held {
    std::shared_ptr<const Snapshot> snapshot;
    Time until = Time::max();
    bool audits = false;  // An audit took it, and not the user.
  };

  absl::StatusOr<Inventory> List(const Visit& visit, bool adapter_only);
  absl::StatusOr<Held> Take(const Inventory& inventory, const Visit& visit, bool audits);
  absl::Status Scramble(const Inventory& inventory, const Visit& visit);
  absl::Status Restore(const Snapshot& snapshot, const Visit& visit,
                       bool (*wanted)(const Subject&) = nullptr);
  absl::Status Note(const std::string& doubt, const Visit& visit);
  absl::StatusOr<std::vector<Difference>> Differences(const Snapshot& snapshot, const Inventory& inventory,
                                                      const Visit& visit);
  void Record(const std::vector<Difference>& differences);

  absl::Status TakeKept(const Inventory& inventory, const Visit& visit);
  absl::Status Reset(const Inventory& inventory, const Visit& visit);
  absl::Status CompareKept(const Visit& visit);
  absl::Status Save(const Visit& visit);

  const Account account_;
  const Port& port_;
  Sink& sink_;
  const Kernels& kernels_;
  const uint32_t rank_;

  Held kept_;                     // For compare, restore and save.
  bool kept_is_current_ = false;  // No update has written since it was taken.
  bool kept_expired_ = false;
  Held rescue_;  // Often the same snapshot.
  std::optional<pb::Audit> audit_;
  bool own_load_ = false;
  std::string skipped_;  // Why this rank sits the audit out.
  std::optional<pb::CheckReport> report_;
};

}  // namespace weightsync
