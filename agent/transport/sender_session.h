#pragma once

#include <list>
#include <optional>
#include <thread>

#include "agent/transport/net/connection.h"
#include "agent/transport/sync_context.h"
#include "agent/transport/transport.h"
#include "stream.pb.h"

namespace weightsync::transport {

// One sync, as sessions serve it.
struct Service {
  std::shared_ptr<SyncContext> sync;
  // As Peer::Read.
  std::function<absl::Status(const pb::PieceQuery&, Gpu*, const Wait&, const BatchHandler&)> read;
  // Sees each batch, with its transport, as it leaves: not one that the session turns away.
  std::function<void(const pb::PieceBatch&)> meter = [](const pb::PieceBatch&) {};
};
// It must not wait.
using FindService = std::function<absl::StatusOr<Service>(const std::string& sync)>;

// The threads that answer queries, one for each that is in progress. Thread-safe.
class QueryThreads {
 public:
  // `work` must end soon after `closing` is raised.
  absl::Status Start(std::function<void()> work);
  // Waits for them all, and refuses more.
  void Close();

  Interrupt closing;

 private:
  struct Thread {
    std::atomic<bool> finished = false;
    std::jthread thread;
  };

  absl::Mutex mutex_;
  std::list<Thread> threads_ ABSL_GUARDED_BY(mutex_);
};

// The sender's end of a session, and of its link. It lasts as long as its connection. Thread-safe.
class SenderSession final : public LinkOwner, public std::enable_shared_from_this<SenderSession> {
 public:
  // `allowed` says whether the caller may read weights.
  static void Accept(std::shared_ptr<Connection> connection, const absl::Status& allowed, FindService find,
                     std::shared_ptr<QueryThreads> threads);

  void Tell(std::string note) override;
  void Ready(std::string) override;
  void Degrade(const absl::Status&) override {}
  void Fail(const absl::Status& cause) override { End(pb::Ending::LINK_FAILED, cause); }

 private:
  SenderSession(std::shared_ptr<Connection> connection, std::shared_ptr<QueryThreads> threads)
      : connection_(std::move(connection)), threads_(std::move(threads)) {}

  // These run on the connection's thread.
  void Greet(const pb::SessionHello& hello, const absl::Status& allowed, const FindService& find);
  void Connect(pb::Transport transport);
  void Listen();
  void Hear(pb::ToSender message);
  void Abort(const absl::Status& cause);

  // These run on a query's thread.
  void Answer(pb::PieceQuery query, Time deadline);
  absl::Status Send(pb::PieceBatch& batch, Payload payload, const std::shared_ptr<Link>& link, Time deadline);
  absl::Status IntoPool(Payload& payload, Time deadline);
  // Waits until the link is ready, with no more than so many batches in flight. It sends heartbeats
  // meanwhile.
  absl::Status AwaitLink(int64_t most_in_flight, Time deadline);

  void SendEnding(pb::Ending::Kind kind, const absl::Status& status) const;
  // Tells the receiver why the session ends.
  void End(pb::Ending::Kind kind, const absl::Status& cause);

  const std::shared_ptr<Connection> connection_;
  const std::shared_ptr<QueryThreads> threads_;
  // These two are set before the first query.
  Service service_;
  std::optional<Capabilities> capabilities_;
  std::list<Interrupt::Watch> watches_;  // For the connection's thread.
  Interrupt ended_;
  absl::Mutex mutex_;
  std::shared_ptr<Link> link_ ABSL_GUARDED_BY(mutex_);
  bool ready_ ABSL_GUARDED_BY(mutex_) = false;
  bool ending_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t queries_ ABSL_GUARDED_BY(mutex_) = 0;
  bool beating_ ABSL_GUARDED_BY(mutex_) = false;  // A heartbeat has yet to be written.
  bool answering_ ABSL_GUARDED_BY(mutex_) = false;
  int64_t in_flight_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace weightsync::transport
