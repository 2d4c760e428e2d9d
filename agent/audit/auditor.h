#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "agent/audit/comparison.h"
#include "agent/audit/engine.h"

namespace weightsync::audit {

// One engine rank's checker: its user's calls, and its part of an audit. It owns the rank's snapshots, so
// none outlives the rank. Used from the rank's thread.
//
// Nothing is scrambled without a snapshot to restore it from. Pieces come from that snapshot only as a last
// resort, and buffers that no sync carries come from it first.
class Auditor {
 public:
  struct CallContext {
    const Spec& spec;
    const Wait& wait;
  };

  Auditor(const Account& account, Engine& engine, const HostKernels& kernels, uint32_t rank)
      : account_(account), engine_(engine), memory_(engine.memory), kernels_(kernels), rank_(rank) {}

  // One of the checker's calls. `withdraw` is called before the first write. Whatever the result, `report`
  // then describes it.
  absl::Status Run(pb::Call::Kind kind, const CallContext& call,
                   const std::function<absl::Status()>& withdraw);

  // The steps of an update. BeforeWrite and EndUpdate come with or without an audit.

  // Between before_update and the first write, undoes what is left of a scramble. `spare` is as in pb::Call.
  // Returns whether that gave the engine its own load back.
  absl::StatusOr<bool> BeforeWrite(bool spare, const CallContext& call);
  // Snapshots and scrambles, unless this audit already has.
  absl::Status Begin(const pb::Audit& audit, bool own_load, const CallContext& call);
  bool auditing() const { return audit_.has_value(); }
  // Compares. If that fails, the engine gets its snapshot back.
  absl::StatusOr<pb::Finding> Conclude(const CallContext& call);
  void EndUpdate(bool succeeded);
  // Undoes the scramble of an audit that was cut short.
  absl::Status Heal(const CallContext& call);
  bool needs_healing() const { return rescue_.snapshot != nullptr && rescue_.audits; }

  // Null unless the engine may be scrambled.
  const Snapshot* rescue() const { return rescue_.snapshot.get(); }
  // Of the present call, if it has checked anything.
  std::optional<pb::CheckReport>& report() { return report_; }

  // When Expire next has something to do.
  Time expiry() const { return std::min(user_snapshot_.until, rescue_.until); }
  void Expire();

 private:
  struct Held {
    std::shared_ptr<const Snapshot> snapshot;
    Time until = Time::max();
    bool audits = false;  // An audit took it, and not the user.
    bool own_load = false;
  };

  absl::StatusOr<Inventory> List(const CallContext& call, bool adapter_only);
  absl::StatusOr<Held> Take(const Inventory& inventory, const CallContext& call, bool audits,
                            Need need = Need::kRequired);
  absl::Status Scramble(const Inventory& inventory, const CallContext& call);
  absl::Status Restore(const Snapshot& snapshot, const CallContext& call,
                       bool (*wanted)(const Subject&) = nullptr);
  // Call it once nothing is scrambled any more.
  absl::Status DropRescue(const CallContext& call);
  absl::Status Note(const CallContext& call, bool overwritten, const std::string& fatal_error = "");
  absl::StatusOr<std::vector<Difference>> Differences(const Snapshot& snapshot, const Inventory& inventory,
                                                      const CallContext& call);
  void Record(const std::vector<Difference>& differences);

  absl::Status TakeForUser(const Inventory& inventory, const CallContext& call);
  absl::Status Reset(const Inventory& inventory, const CallContext& call,
                     const std::function<absl::Status()>& withdraw);
  absl::Status CompareForUser(const CallContext& call);
  absl::Status Save(const CallContext& call);

  const Account account_;
  Engine& engine_;
  const RankMemory& memory_;
  const HostKernels& kernels_;
  const uint32_t rank_;

  Held user_snapshot_;                  // For compare, restore and save.
  bool user_snapshot_current_ = false;  // No update has written since it was taken.
  bool user_snapshot_expired_ = false;
  Held rescue_;  // What undoes the scramble. It often shares its snapshot with `user_snapshot_`.
  // The next update is the sync that the user is checking. What it leaves scrambled is for compare to find.
  bool on_trial_ = false;
  bool mended_ = false;  // This update has written back what no sync carries.
  std::optional<pb::Audit> audit_;
  std::string skipped_;  // Why this rank skips the audit.
  std::optional<pb::CheckReport> report_;
};

}  // namespace weightsync::audit
