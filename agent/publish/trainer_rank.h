#pragma once

#include "agent/coordinator/rank_call.h"
#include "agent/publish/piece_server.h"
#include "agent/publish/version_writer.h"

namespace weightsync::publish {

// A trainer rank's calls. Used from the rank's thread.
class TrainerRank {
 public:
  TrainerRank(TrainerStore& store, PieceServer& server, uint64_t member, const RankMemory& memory)
      : store_(store), server_(server), member_(member), memory_(memory) {}
  ~TrainerRank();

  // Before each call: pieces may be read from the rank during it, unless its memory is gone.
  void Begin(const pb::Call& request);
  absl::StatusOr<pb::Report> Publish(RankCall& call);

 private:
  absl::StatusOr<Published> Fill(const pb::Fill& fill, VersionWriter& writer, RankCall& call);

  TrainerStore& store_;
  PieceServer& server_;
  const uint64_t member_;
  const RankMemory& memory_;
};

}  // namespace weightsync::publish
