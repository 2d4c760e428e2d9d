#pragma once

#include "agent/distribute/distribution.h"

namespace weightsync::distribute {

// Answers other rollout nodes. It fetches on their behalf only what its own ranks are going to need too, so a
// joiner costs the nodes before it no memory. Thread-safe.
class Relay final : public transport::Peer {
 public:
  explicit Relay(Distribution& node) : node_(node) {}

  absl::Status Read(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                    const BatchHandler& handler) override;

 private:
  Distribution& node_;
};

}  // namespace weightsync::distribute
