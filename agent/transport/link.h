#pragma once

// The seam between the agent and whatever moves its bytes: capabilities, connect, move and abort. Queries,
// batches, ordering, deadlines and the choice of a back end are all above it. tests/agent/transport has the
// suite that every back end must pass.

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "agent/transport/payload.h"
#include "common/clock.h"

namespace weightsync::transport {

class SyncContext;

// One end's session: a connection for messages between two agents, which is as private as their control
// plane. Its methods never wait, may be called from any thread, and do nothing once the link has been
// aborted. They may call Link::Abort, so the link must not hold a lock of its own.
class LinkOwner {
 public:
  virtual ~LinkOwner() = default;

  // The other end's Link::Hear gets the notes, in order.
  virtual void Tell(std::string note) = 0;
  // This end is connected and tested, and takes moves. `via` is for people, such as "verbs on mlx5_0".
  virtual void Ready(std::string via) = 0;
  // The link works, but not as well as was asked for. With kPermissionDenied a new one would do no better.
  virtual void Degrade(const absl::Status& cause) = 0;
  // Ends the session, and so aborts both ends. With kCancelled nothing is at fault, and a new link is made at
  // once. kPermissionDenied is a choice of this node's, and no fault either.
  virtual void Fail(const absl::Status& cause) = 0;
};

// One end of a way for bytes to go from one agent to another, for one sync and one query at a time. No method
// waits, as they run on the threads that serve every socket. Thread-safe.
class Link {
 public:
  enum class End { kSender, kReceiver };
  using Done = std::function<void()>;

  virtual ~Link() = default;

  // Is called once, before the rest.
  virtual void Start() = 0;
  // The note may be any bytes. One that makes no sense fails the link.
  virtual void Hear(std::string_view note) = 0;
  // Sends the payload or, at the receiver, fills it. The two ends' moves are matched by their order, and
  // several are in flight. Sizes come from the peer, so a move that is larger than its match must fail the
  // link or never finish. `done` runs on any thread, and never if the move fails. The link holds the payload
  // for as long as a device may touch it, even after Abort.
  virtual void Move(Payload payload, Done done) = 0;
  // `cause` is kDeadlineExceeded if this link has hung.
  virtual void Abort(const absl::Status& cause) = 0;

  // Null unless it moves device buffers, which must then be this GPU's at the receiver.
  virtual std::shared_ptr<Gpu> gpu() const { return nullptr; }
  // Why a sender that is sound must not carry the next batch. The query goes on by another back end.
  virtual absl::Status Busy() const { return absl::OkStatus(); }
};

struct Capabilities {
  pb::Transport transport;
  // Whether its bytes have TLS where the agents do.
  bool encrypts = false;
  // It runs on a GPU and can move device buffers, so it is only for an engine that has paused.
  bool on_gpu = false;
  // The host bytes of its payloads must lie in the sync's buffer pools.
  bool needs_pool = false;
  // A new link may take another route, so one that hangs is replaced even if there is no back end to fall
  // back to.
  bool reroutes = false;
  // How many moves it wants in flight.
  int window = 2;
};

struct LinkOptions {
  Link::End end;
  std::shared_ptr<SyncContext> sync;
  // The two ends of the session. The receiver's `peer` is the address that it dialled.
  std::string peer;
  std::string local_host;
  // At the receiver: the GPU that the pieces are bound for, if the back end runs on one.
  std::shared_ptr<Gpu> gpu;
  // The receiver's session fails a link that takes twice this to connect, or to finish a move.
  Duration patience;
};

// One transport, for one sync. No method waits. Thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Capabilities capabilities() const = 0;
  // Why this node should not try to receive by it now. kNotFound means that the node has no such hardware,
  // which Auto need not mention, and which does not stop a spec that names the transport from trying.
  // kPermissionDenied is a choice, so that even such a spec goes on by another.
  virtual absl::Status Usable(const Gpu* /*bound_for*/) const { return absl::OkStatus(); }
  // The link holds `owner` no longer than until it is aborted. It may outlive the back end.
  virtual absl::StatusOr<std::shared_ptr<Link>> Connect(const LinkOptions& options,
                                                        std::shared_ptr<LinkOwner> owner) = 0;
};

}  // namespace weightsync::transport
