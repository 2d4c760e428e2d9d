#pragma once

#include "agent/audit/engine.h"
#include "agent/update/decoded_deltas.h"
#include "agent/update/local_sources.h"
#include "agent/update/offload_cache.h"
#include "agent/update/update_report.h"

namespace weightsync::update {

// What a sync's engine ranks use of their node. It outlives them.
struct EngineServices {
  Distribution& node;
  publish::TrainerStore& store;
  const publish::PieceServer& server;  // Of this node's trainer ranks.
  OffloadCache& offloads;
};

// The arguments of one round.
struct Round {
  const pb::Round& directive;
  uint64_t held;                  // The version that the rank held before this update, or zero.
  const audit::Snapshot* rescue;  // What the engine held before the checker scrambled it, or null.
  const Wait& wait;
  UpdateStats& stats;
  coordinator::Stopwatch& stopwatch;
};

// What an engine rank is to hold, beside what its verifier knows that it does hold. Each is by piece.
struct Targets {
  std::vector<std::optional<uint64_t>> fingerprints;  // Nothing for one that will come with its piece.
  std::vector<bool> damaged;  // It failed verification, and has not been written since.
};

// Gets pieces and writes them to an engine rank, for one round. Used from the rank's thread.
class PieceWriter {
 public:
  // What lasts from round to round.
  struct Context : EngineServices {
    audit::Engine& engine;
    const PieceTable& table;
    Targets& targets;
    DecodedDeltas& decoded;
  };
  enum class Sending {
    kAsHeld,
    kWhole,
    kFramed,  // Whole, after a loan has failed.
    kRepair,  // Whole, and not fetched through a relay. A loader's piece is not from the host copy either.
  };

  PieceWriter(const Context& context, const Round& round, Search search)
      : context_(context), round_(round), search_(std::move(search)) {}

  // Brings the pieces to their targets, as far as the first that no source has. They are in rising order.
  absl::Status Write(std::span<const uint32_t> pieces, Sending sending);
  // Writes one batch of a loader's pieces, whole. The report counts the deltas that advanced the host copy,
  // as only those crossed the network.
  absl::Status WriteForLoader(std::span<const uint32_t> pieces, bool resent);
  const std::optional<pb::Applied::Missing>& missing() const { return missing_; }

 private:
  absl::Status WriteSome(Pass& pass, std::span<const uint32_t> pieces, Sending sending);
  absl::Status Take(Pass& pass, uint32_t number, distribute::Delivery&& delivery, bool counts_on_wire);
  void Count(uint32_t number, int64_t bytes, int64_t wire_bytes, bool delta);

  // Written from a loan, and yet to be seen to have landed.
  struct Lent {
    uint32_t number;
    bool delta;
    bool counts_on_wire;
  };

  const Context& context_;
  const Round& round_;
  const Search search_;
  UpdateStats& stats_ = round_.stats;
  HostCopy::Reader host_copy_{context_.node.host_copy, search_.wait.deadline - Clock::now()};
  distribute::Upstream upstream_{context_.node.peers};
  std::vector<Lent> lent_;
  absl::flat_hash_map<uint32_t, int64_t> delta_bytes_;  // Of the loader's pieces that are being written.
  std::optional<pb::Applied::Missing> missing_;
};

}  // namespace weightsync::update
