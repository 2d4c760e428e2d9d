#pragma once

#include <memory>
#include <string>

#include "agent/sync/node.h"
#include "agent/sync/visit.h"

namespace weightsync {

// Secures a source for all of one engine rank's memory, so that the engine may give it up, and writes back
// what no round does. Used from the rank's thread.
class Offloader {
 public:
  Offloader(Node& node, uint64_t member, const pb::Join& join, const Port& port, Sink& sink);
  ~Offloader();

  struct Secured {
    uint64_t version = 0;  // The node has this version or a newer one. Zero if it was not needed or kept.
    pb::Report report;
  };
  // `held` is the version that the engine holds, or zero, and `newest` is the coordinator's answer. If it
  // fails, the engine must keep its memory.
  absl::StatusOr<Secured> Offload(uint64_t held, const pb::Outcome& newest, bool own_load,
                                  const Visit& visit);
  // The coordinator knows. If the base is `secured`, it is told how that advances.
  void Sleep(bool secured);

  // Whether it can wake with no version. If so, it still can once one is published.
  bool HoldOwnLoad();
  // After before_update. Returns whether the engine has its own load back.
  absl::StatusOr<bool> Wake(const Visit& visit);
  // Fails unless the wake and the present plan together write all of the engine.
  absl::Status Confirm(const Wait& wait);
  // The update has succeeded.
  void Woken();

  // Before a round's pieces are written, and after: keeps the base in step with the plan, and fills what it
  // lacks from the engine. A base that the ledger refuses is only a reason in the tally.
  void Claim(const Spec& spec, uint64_t version, Tally& tally);
  absl::Status Replenish(uint64_t version, const Wait& wait, Tally& tally);

 private:
  bool Keeps(const Spec& spec) const;
  absl::Status ClaimPieces(uint64_t version);
  void Unclaim();
  // Gives the base the pieces that it lacks, or with `stale_too` lacks at `version`. Returns the bytes that
  // it read from the engine.
  absl::StatusOr<int64_t> Fill(uint64_t version, bool stale_too, const Wait& wait);
  absl::StatusOr<std::shared_ptr<Shelf::Item>> Save(const Inventory& inventory, bool stopgap,
                                                    const Wait& wait, int64_t& copied);

  Node& node_;
  const uint64_t member_;
  const std::string group_;
  const Port& port_;
  Sink& sink_;
  bool has_slept_;
  bool claimed_ = false;
  std::shared_ptr<Shelf::Item> remainder_;
  std::shared_ptr<Shelf::Item> own_load_;
};

}  // namespace weightsync
