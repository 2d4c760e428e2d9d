#pragma once

#include <deque>
#include <optional>

#include "agent/transport/net/connection.h"
#include "agent/transport/sync_context.h"
#include "agent/transport/transport.h"
#include "stream.pb.h"

namespace weightsync::transport {

// How a query or a session ended, and so who is at fault.
struct Outcome {
  pb::Ending::Kind kind;
  absl::Status status;
};

// The receiver's end of a session, and of its link. It lasts until it fails or is closed. Thread-safe.
class ReceiverSession final : public LinkOwner, public std::enable_shared_from_this<ReceiverSession> {
 public:
  struct State {
    std::shared_ptr<Link> link;  // Null until it is ready.
    std::string via;
    absl::Status degraded;
    std::optional<Time> heard;  // When the sender first said anything after the last query.
    std::optional<Outcome> failure;
  };

  // With no `backend` it has no link.
  static std::shared_ptr<ReceiverSession> Open(std::shared_ptr<Connection> connection, Backend* backend,
                                               LinkOptions options);

  SyncContext& sync() const { return *options_.sync; }
  const std::string& peer() const { return options_.peer; }
  const std::optional<Capabilities>& capabilities() const { return capabilities_; }
  Time opened() const { return opened_; }
  State state() const;

  // The last query must have ended. `group` is woken by all that happens from now on.
  void Ask(const pb::PieceQuery& query, Time deadline, std::shared_ptr<StreamGroup> group);
  // The next batch or ending, or null.
  std::shared_ptr<pb::ToReceiver> Next();
  // Whether a heartbeat has come since the last call. Those overtake batches whose bytes are on their way.
  bool TakeHeartbeat();
  void Close(const Outcome& outcome);

  void Tell(std::string note) override;
  void Ready(std::string via) override;
  void Degrade(const absl::Status& cause) override;
  void Fail(const absl::Status& cause) override { Close({pb::Ending::LINK_FAILED, cause}); }

 private:
  ReceiverSession(std::shared_ptr<Connection> connection, Backend* backend, LinkOptions options);

  // These run on the connection's thread.
  void Connect(Backend* backend);
  void Listen() ABSL_LOCKS_EXCLUDED(mutex_);
  void Hear(const std::shared_ptr<pb::ToReceiver>& heard);
  absl::Status Explained(const absl::Status& lost) const;
  void Abort(const absl::Status& cause);

  void Wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Connection> connection_;
  const LinkOptions options_;
  const std::optional<Capabilities> capabilities_;
  const Time opened_ = Clock::now();
  mutable absl::Mutex mutex_;
  std::shared_ptr<Link> link_ ABSL_GUARDED_BY(mutex_);
  State state_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<StreamGroup> group_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<pb::ToReceiver>> inbox_ ABSL_GUARDED_BY(mutex_);
  bool inbox_full_ ABSL_GUARDED_BY(mutex_) = false;  // So nothing is being read.
  bool answered_ ABSL_GUARDED_BY(mutex_) = false;    // Ever.
  bool heartbeat_ ABSL_GUARDED_BY(mutex_) = false;
};

Outcome OutcomeOf(const pb::Ending& ending);

}  // namespace weightsync::transport
