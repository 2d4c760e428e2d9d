#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"
#include "agent/transport/transport.h"

namespace weightsync {

// A trainer's node, as a rollout node sees it.
struct Peer {
  struct Want {
    const Piece* piece;
    int width;
    std::optional<uint64_t> held;
    uint64_t target;
  };
  // Takes each want's number in turn, and its route, which is empty if the node has none. A route that
  // failed its checks is an error.
  using RouteHandler =
      std::function<absl::Status(size_t want, const absl::StatusOr<std::vector<Frame>>& route)>;

  // The pieces' fingerprints in `version`, or none if the node cannot tell them all.
  absl::StatusOr<std::vector<uint64_t>> Describe(const std::string& sync, uint64_t version,
                                                 const std::vector<const Piece*>& pieces,
                                                 const Wait& wait) const;
  absl::Status Fetch(const std::string& sync, const std::vector<Want>& wants, const Wait& wait,
                     const RouteHandler& handler) const;

  std::string address;
  std::shared_ptr<Supplier> supplier;
};

}  // namespace weightsync
