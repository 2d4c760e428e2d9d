#pragma once

#include "agent/audit/auditor.h"
#include "agent/gpu/generation.h"
#include "agent/update/offloader.h"

namespace weightsync::update {

// An engine rank's calls: update, offload and the checker's. Used from the rank's thread.
class EngineRank {
 public:
  EngineRank(const EngineServices& services, uint64_t member, const pb::Join& join, RankMemory& memory,
             const Spec& spec);
  ~EngineRank();

  // The version that it is known to hold, or zero.
  uint64_t held() const { return held_; }
  uint64_t plan_key() const { return updater_.plan_key(); }
  // Before the coordinator hears of a call, which it may adjust. The memory has the call's layout.
  void Begin(pb::Call& request);
  // `gpu` is that of its device window, or null.
  absl::StatusOr<pb::Report> Run(const pb::Call& request, RankCall& call, Gpu* gpu);
  // After each call, however it went. Returns what it has checked, if anything.
  std::optional<pb::CheckReport> End(const pb::Call& request, const absl::Status& result, RankCall& call);
  // Undoes the scramble of an audit that the call cut short. If this fails too, the next update tries again.
  bool needs_healing() const { return scrambled_in_call_ && auditor_.needs_healing(); }
  void Heal(const Spec& spec, const Wait& wait) { auditor_.Heal({spec, wait}).IgnoreError(); }

  // Between calls.
  void Prepare(VersionId version, Duration timeout, Interrupt& interrupt);
  audit::Auditor& auditor() { return auditor_; }

 private:
  struct Update;

  absl::StatusOr<pb::Report> RunUpdate(Update& update);
  absl::Status RunRound(const pb::Round& directive, Update& update, const Wait& wait);
  absl::Status Prove(Update& update);
  // Makes the links that the plan will need. They take seconds, which the pause should not have.
  void Connect(const pb::EnginePlan& plan, Update& update, const Wait& wait);
  absl::Status Pause(Update& update, const Wait& wait);
  absl::Status Resume(const Update& update, const Wait& wait);
  absl::Status Replan(const pb::Round& round, const Wait& wait);
  absl::Status BeginAudit(const Round& round, Update& update);
  absl::Status Finish(Update& update, const Wait& wait);
  absl::StatusOr<pb::Report> Conclude(const pb::Outcome& outcome, Update& update);
  // For a hook in which the engine's own code runs.
  absl::Status RunHook(pb::Hook hook, const Wait& wait);
  // The checker's calls, and offload.
  absl::StatusOr<pb::Report> RunAlone(const pb::Call& request, RankCall& call);
  // The engine's memory is no longer a version.
  void Invalidate(RankCall& call);
  // Tells the node's cache what this rank is going to read.
  void Announce();

  Distribution& node_;
  const uint64_t member_;
  RankMemory& memory_;
  audit::Engine engine_{memory_};
  EngineUpdater updater_;
  audit::Auditor auditor_;
  Offloader offloader_;
  gpu::Generation generation_;
  pb::Tiers tiers_;  // Of the present plan.
  uint64_t held_ = 0;
  uint64_t followed_ = 0;     // The last version that it reached.
  bool has_adapter_ = false;  // The last round came with an adapter's configuration.

  // Of the present call.
  bool in_round_ = false;  // A call that fails before its round leaves the engine as it was.
  bool scrambled_in_call_ = false;
};

}  // namespace weightsync::update
