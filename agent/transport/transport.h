#pragma once

// How the rest of the agent reaches other agents. link.h has the seam below it.

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "agent/transport/payload.h"
#include "common/interrupt.h"
#include "common/queue.h"

namespace weightsync::transport {

class SyncContext;

// Takes each batch of an answer. An error ends the query, and is what it returns.
using BatchHandler = std::function<absl::Status(pb::PieceBatch&&, const Payload&)>;

// A stream with nothing to send says this often that it is alive.
inline constexpr std::chrono::milliseconds kHeartbeat(250);

// Such a batch only shows each end that the other is still there.
inline bool IsIdle(const pb::PieceBatch& batch) {
  return batch.deliveries().empty() && batch.manifests().empty() && batch.version() == 0;
}

inline absl::Status ReceiverGone() { return absl::CancelledError("the receiver has gone."); }

// The streams that one thread reads side by side.
class StreamGroup {
 public:
  // Has the thread poll them all, at that time at the latest. Thread-safe.
  void Wake(Time when = Time::min());
  void Sleep(Time until);

  // The batches that they have buffers for and have not handed over, and the large ones among those that are
  // not in the ledger. For the reading thread.
  int in_flight = 0;
  int on_heap = 0;

 private:
  absl::Mutex mutex_;
  Time due_ ABSL_GUARDED_BY(mutex_) = Time::max();
};

// A query in progress. Dropping it gives the query up.
class Stream {
 public:
  virtual ~Stream() = default;
  // Hands over what has come, and never waits for more. Gives how the query ended, once it has.
  virtual std::optional<absl::Status> Poll(const BatchHandler& handler) = 0;
};

// A node that answers queries for pieces, whether it is this one or another. Thread-safe.
class Peer {
 public:
  virtual ~Peer() = default;

  // With a `gpu`, which whole pieces are bound for or which sends them on, they may come in device buffers. A
  // Watch runs until it fails or is interrupted.
  virtual absl::Status Read(const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                            const BatchHandler& handler) = 0;
  // The same without waiting. The peer and the query outlive the stream, which ends by itself at the
  // deadline. Unless it is overridden, it runs Read on a thread of its own.
  virtual std::unique_ptr<Stream> Open(const pb::PieceQuery& query, Gpu* gpu, Time deadline,
                                       const std::shared_ptr<StreamGroup>& group);
};

struct Reading {
  std::shared_ptr<Peer> peer;
  pb::PieceQuery query;
  BatchHandler handler;
  absl::Status status;  // How it ended.
};

// Reads them all at once. The handlers run on the calling thread.
void ReadAll(std::span<Reading> readings, Gpu* gpu, const Wait& wait);
// Read, for a peer that overrides Open.
absl::Status ReadByOpening(Peer& peer, const pb::PieceQuery& query, Gpu* gpu, const Wait& wait,
                           const BatchHandler& handler);

// The other agents, as one sync on one node reaches them. Thread-safe.
class Network {
 public:
  // Is told why an agent's pieces do not come by NCCL, and OK once they do or need not.
  using NcclNote = std::function<void(const std::string& address, const absl::Status& cause)>;

  virtual ~Network() = default;
  virtual std::shared_ptr<Peer> Dial(const std::string& address) = 0;
  // Closes the connections that no query is using.
  virtual void Release() {}
};

// An agent's way to the others. Thread-safe.
class Transport {
 public:
  virtual ~Transport() = default;

  // Gives the context its back ends.
  virtual std::unique_ptr<Network> Join(const std::shared_ptr<SyncContext>& sync, Network::NcclNote note) = 0;

  // Sends `events` to a coordinator and hands over its directives, until the connection fails or is
  // interrupted. Then closes `events` and says why.
  virtual absl::Status Attend(const std::string& address, Queue<pb::Event>& events,
                              const std::function<void(pb::Directive&&)>& handler, Interrupt& interrupt) = 0;
};

}  // namespace weightsync::transport

namespace weightsync {
using transport::BatchHandler;
}  // namespace weightsync
