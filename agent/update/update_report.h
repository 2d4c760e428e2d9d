#pragma once

#include "agent/coordinator/rank_call.h"
#include "agent/distribute/piece_source.h"

namespace weightsync::update {

// What one rank's update has come to, over all the rounds that it took.
struct UpdateStats {
  // Why the engine needs whole pieces, if that is no surprise.
  enum class Cause { kNone, kOffload, kReset };

  int64_t wire_bytes = 0;
  // The sizes of the pieces that were written, by how they came.
  int64_t delta_bytes = 0;
  int64_t whole_bytes = 0;
  std::map<Cause, int64_t> whole_pieces;  // Repairs aside.
  int64_t rescued_pieces = 0;             // They came from the engine's own snapshot.
  int64_t repaired = 0;
  std::optional<std::string> first_repaired;
  bool waking = false;
  bool resent = false;                      // spec.transfer.fullEvery has been carried out.
  absl::Status host_copy;                   // Why the node keeps none, although it should.
  std::optional<std::string> silent_relay;  // See Subscriptions::SilentRelay.
  distribute::FetchStats fetch;
};

// `what` follows "no node holds".
pb::Applied::Missing MissingPiece(const std::string& what, const UpdateStats& stats);
// Empty if no piece came from a reset engine's own copy.
std::string RescueNote(const UpdateStats& stats);
// Also gives the call its reasons.
pb::Report UpdateReport(const pb::Outcome& outcome, const UpdateStats& stats, RankCall& call);

}  // namespace weightsync::update
