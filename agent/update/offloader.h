#pragma once

#include "agent/update/engine_updater.h"

namespace weightsync::update {

// Secures a source for all of one engine rank's memory, so that the engine may give it up, and writes back
// what no round does. Used from the rank's thread.
class Offloader {
 public:
  struct Secured {
    uint64_t version = 0;  // The node has this version or a newer one. Zero if it was not needed or kept.
    pb::Report report;
  };

  Offloader(const EngineServices& services, uint64_t member, const pb::Join& join, audit::Engine& engine,
            const EngineUpdater& updater, const Spec& spec);
  ~Offloader();

  // `held` is the version that the engine holds, or zero, and `newest` is the coordinator's answer. If it
  // fails, the engine must keep its memory.
  absl::StatusOr<Secured> Offload(uint64_t held, const pb::Outcome& newest, bool own_load, RankCall& call,
                                  const Wait& wait);
  // Call it once the coordinator has heard of the offload. With `secured`, the coordinator is told each
  // version that the host copy reaches.
  void Sleep(bool secured) {
    if (claimed_) host_copy_.SetUse(member_, asleep_, secured);
  }
  // Whether it can wake with no version. If so, it still can once one is published.
  bool HoldOwnLoad();
  // After before_update. Returns whether the engine has its own load back.
  absl::StatusOr<bool> Wake(const Spec& spec, const Wait& wait);
  // Fails unless the wake and the present plan together write all of the engine.
  absl::Status Confirm(const Wait& wait);
  // An update has succeeded.
  void OnUpdated();

  // Before a round's pieces are written: keeps the host copy in step with the plan. Returns why the node
  // keeps none although it should, which fails nothing.
  absl::Status Claim(const Spec& spec, uint64_t version, bool waking);
  // After they are: fills what the copy lacks from the engine. A refusal goes to `refusal`.
  absl::Status FillHostCopy(uint64_t version, const Wait& wait, absl::Status& refusal);
  bool has_copy() const { return host_copy_.PiecesOf(member_) != nullptr; }

 private:
  bool Keeps(const Spec& spec) const;
  absl::Status ClaimPieces(uint64_t version, Need need);
  void Unclaim();
  void MarkAwake();
  absl::Status ReserveStore(Need need);
  // Gives the host copy the pieces that it lacks, or with `stale_too` lacks at `version`. Returns the bytes
  // that it read from the engine.
  absl::StatusOr<int64_t> Fill(uint64_t version, bool stale_too, const Wait& wait);
  absl::StatusOr<std::shared_ptr<OffloadCache::Item>> Save(const audit::Inventory& inventory,
                                                           bool until_version, const Wait& wait,
                                                           int64_t& copied);

  const EngineServices services_;
  HostCopy& host_copy_ = services_.node.host_copy;
  const uint64_t member_;
  const std::string group_;
  audit::Engine& engine_;
  const RankMemory& memory_ = engine_.memory;
  const EngineUpdater& updater_;
  bool has_slept_;
  bool claimed_ = false;
  HostCopy::Use asleep_ = HostCopy::Use::kAsleep;  // How the last offload depends on the host copy.
  std::shared_ptr<OffloadCache::Item> remainder_;
  std::shared_ptr<OffloadCache::Item> own_load_;
};

}  // namespace weightsync::update
