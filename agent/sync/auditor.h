#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "agent/checker/comparison.h"
#include "agent/sync/visit.h"

namespace weightsync {

// One engine rank's checker: its user's calls, and its part of an audit. It owns the rank's snapshots, so
// none outlives the rank. Used from the rank's thread.
//
// Nothing is scrambled without a copy to come back to. That copy is the source of last resort for pieces,
// and the first for buffers that no sync carries.
class Auditor {
 public:
  Auditor(const Account& account, const Port& port, Sink& sink, const HostKernels& kernels, uint32_t rank)
      : account_(account), port_(port), sink_(sink), kernels_(kernels), rank_(rank) {}

  // One of the checker's calls. `withdraw` is called before the first write. Whatever the result, `report`
  // then describes it.
  absl::Status Run(pb::Call::Kind kind, const Visit& visit, const std::function<absl::Status()>& withdraw);

  // The steps of an update. BeforeWrite and EndUpdate come with or without an audit.

  // Between before_update and the first write, undoes what is left of a scramble. `spare` is as in pb::Call.
  // Returns whether that gave the engine its own load back.
  absl::StatusOr<bool> BeforeWrite(bool spare, const Visit& visit);
  // Snapshots and scrambles, unless this audit already has.
  absl::Status Begin(const pb::Audit& audit, bool own_load, const Visit& visit);
  bool auditing() const { return audit_.has_value(); }
  // Compares. If that fails, the engine gets its snapshot back.
  absl::StatusOr<pb::Finding> Conclude(const Visit& visit);
  void EndUpdate(bool succeeded);
  // Undoes the scramble of an audit that was cut short.
  absl::Status Heal(const Visit& visit);
  bool needs_healing() const { return rescue_.snapshot != nullptr && rescue_.audits; }

  // Null unless the engine may be scrambled.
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
    bool own_load = false;
  };

  absl::StatusOr<Inventory> List(const Visit& visit, bool adapter_only);
  absl::StatusOr<Held> Take(const Inventory& inventory, const Visit& visit, bool audits);
  absl::Status Scramble(const Inventory& inventory, const Visit& visit);
  absl::Status Restore(const Snapshot& snapshot, const Visit& visit,
                       bool (*wanted)(const Subject&) = nullptr);
  // Nothing is scrambled any more.
  absl::Status DropRescue(const Visit& visit);
  absl::Status Note(const Visit& visit, bool overwritten, const std::string& doubt = "");
  absl::StatusOr<std::vector<Difference>> Differences(const Snapshot& snapshot, const Inventory& inventory,
                                                      const Visit& visit);
  void Record(const std::vector<Difference>& differences);

  absl::Status TakeKept(const Inventory& inventory, const Visit& visit);
  absl::Status Reset(const Inventory& inventory, const Visit& visit,
                     const std::function<absl::Status()>& withdraw);
  absl::Status CompareKept(const Visit& visit);
  absl::Status Save(const Visit& visit);

  const Account account_;
  const Port& port_;
  Sink& sink_;
  const HostKernels& kernels_;
  const uint32_t rank_;

  Held kept_;                     // For compare, restore and save.
  bool kept_is_current_ = false;  // No update has written since it was taken.
  bool kept_expired_ = false;
  Held rescue_;  // Often the same snapshot.
  // The next update is the sync that the user is checking. What it leaves scrambled is for compare to find.
  bool on_trial_ = false;
  bool mended_ = false;  // This update has written back what no sync carries.
  std::optional<pb::Audit> audit_;
  std::string skipped_;  // Why this rank sits the audit out.
  std::optional<pb::CheckReport> report_;
};

}  // namespace weightsync
