#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "agent/plan/piece.h"
#include "agent/store/frame_log.h"
#include "agent/transport/transport.h"

namespace weightsync {

// The GPU that pieces are bound for.
struct Berth {
  Gpu* gpu;
  // Is called after the last piece of each cargo. The sender may be waiting for that cargo to be let go.
  // Without it, the pieces come into host memory.
  std::function<absl::Status()> unload;
  std::string& detour;  // See pb::Parcel.
};

// A node that has pieces, as a rollout node sees it.
struct Peer {
  struct Want {
    const Piece* piece;
    int width;
    std::optional<uint64_t> held;
    std::optional<uint64_t> target;  // If it is deferred, Fetch sets it.
  };
  // Takes each want's number in turn, and its route, which is empty if the node has none. A route that
  // failed its checks is an error.
  using RouteHandler =
      std::function<absl::Status(size_t want, const absl::StatusOr<std::vector<Frame>>& route)>;
  struct Extras {
    const Berth* berth = nullptr;
    std::optional<uint64_t> lane;  // See pb::FetchRequest.
    // Is called at each sign of life. An error ends the fetch.
    std::function<absl::Status()> on_parcel;
  };

  // Has the pieces' fingerprints in `version`, or none.
  absl::StatusOr<pb::Description> Describe(const std::string& sync, uint64_t version,
                                           const std::vector<const Piece*>& pieces, bool may_defer,
                                           const Wait& wait) const;
  absl::Status Fetch(const std::string& sync, uint64_t version, std::vector<Want>& wants, const Wait& wait,
                     const RouteHandler& handler, const Extras& extras) const;

  std::string address;
  std::shared_ptr<Supplier> supplier;
  bool local = false;  // It is this node.
};

}  // namespace weightsync
