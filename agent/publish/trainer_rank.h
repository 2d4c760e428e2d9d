#pragma once

#include "agent/coordinator/rank_call.h"
#include "agent/publish/piece_server.h"
#include "agent/publish/quantized_shards.h"
#include "agent/publish/version_writer.h"

namespace weightsync::publish {

// A trainer rank's calls. Used from the rank's thread.
class TrainerRank {
 public:
  TrainerRank(TrainerStore& store, PieceServer& server, uint64_t member, const RankMemory& memory)
      : store_(store), server_(server), member_(member), shards_(memory) {}
  ~TrainerRank();

  // Before each call: pieces may be read from the rank during it, unless its memory is gone.
  void Begin(const pb::Call& request);
  absl::StatusOr<pb::Report> Publish(RankCall& call);

 private:
  // Has the rank measure what it quantises, and returns that after the exchange. Nothing if no rank does.
  absl::StatusOr<std::optional<pb::Maxima>> Measure(const pb::Fill& fill, const Attempt& attempt,
                                                    RankCall& call);
  absl::StatusOr<Published> Fill(const pb::Fill& fill, std::optional<pb::Maxima> maxima,
                                 VersionWriter& writer, RankCall& call);

  TrainerStore& store_;
  PieceServer& server_;
  const uint64_t member_;
  QuantizedShards shards_;
  const RankMemory& memory_ = shards_.memory();
  bool readable_ = false;  // Its memory is there in the present call.
};

}  // namespace weightsync::publish
