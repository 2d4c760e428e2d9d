#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "agent/distribute/piece_source.h"
#include "agent/transport/buffer_pool.h"
#include "common/backoff.h"
#include "common/timer.h"

namespace weightsync::distribute {

// The other nodes of a sync, as this one sees them: its place in each lane's chain, and which relays have
// failed it. Thread-safe.
class Peers {
 public:
  struct Options {
    std::string sync;
    std::string self;
    Timer& timer;
    std::function<std::shared_ptr<transport::Peer>(const std::string& address)> dial;
    std::function<Duration()> timeout;
    // Counts a fallback that belongs to no call.
    std::function<void(pb::Reason::Code)> count;
    // Counts a batch that has come from another node.
    std::function<void(const pb::PieceBatch&)> meter = [](const pb::PieceBatch&) {};
    // For the whole pieces that it relays. It may be null.
    transport::BufferPool* outgoing = nullptr;
  };

  explicit Peers(Options options) : options_(std::move(options)) {}

  const std::string& self() const { return options_.self; }
  Duration timeout() const { return options_.timeout(); }
  transport::BufferPool* outgoing() const { return options_.outgoing; }
  // How long a relay may be silent, and how long one waits for a reader that has not come.
  Duration idle_timeout() const;
  // How long a node goes on sending heartbeats while it hears nothing itself. That lets it pass two silent
  // relays over, so the nodes after it in the chain need not.
  Duration stall_timeout() const { return 3 * idle_timeout(); }
  void Count(pb::Reason::Code code) const { options_.count(code); }
  void Count(const FetchStats& stats) const;

  // Returns whether they have changed.
  bool SetChains(const pb::Retain& retain);
  pb::Chain ChainOf(uint64_t lane) const;
  // The nearest relay that has not failed such a query lately. Only fresh readers ask unsubscribed ones.
  std::optional<std::string> RelayFor(uint64_t lane, bool fresh, pb::PieceQuery::BodyCase kind) const;
  void NoteResult(const std::string& relay, pb::PieceQuery::BodyCase kind, const absl::Status& result);

  std::shared_ptr<transport::Peer> Dial(const std::string& address) const { return options_.dial(address); }
  // Any node but a trainer's is given up once it has been silent for one idle timeout.
  absl::Status Read(transport::Peer& peer, const std::string& address, pb::PieceQuery query, Gpu* gpu,
                    const Wait& wait, const BatchHandler& handler) const;
  // For a query of a trainer's node, to be read beside others.
  transport::Reading ReadingOf(const std::string& address, pb::PieceQuery query, BatchHandler handler) const;
  // Makes the links that a rank on `gpu` is going to use, to the lane's relay or else to those trainer nodes.
  void Connect(uint64_t lane, std::span<const std::string> sources, Gpu& gpu, const Wait& wait) const;

 private:
  const Options options_;
  mutable absl::Mutex mutex_;
  std::map<uint64_t, pb::Chain> chains_ ABSL_GUARDED_BY(mutex_);
  // By address, and by whether it is for watching.
  std::map<std::pair<std::string, bool>, Backoff> backoffs_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace weightsync::distribute
