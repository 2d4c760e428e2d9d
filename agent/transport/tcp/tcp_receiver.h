#pragma once

#include <map>
#include <vector>

#include "agent/transport/tcp/slice.h"
#include "agent/transport/tcp/tcp.h"
#include "tcp.pb.h"

namespace weightsync::transport {

// The ways from these interfaces to those that a sender has offered: one for each of the sender's.
std::vector<Reactor::Route> RoutesTo(const pb::TcpOffer& offer, const std::vector<Interface>& own);

// Dials the sender's interfaces, and reads each slice straight into its move's payload. If none of those can
// be reached, it dials the session's address.
class TcpReceiver final : public Link, public std::enable_shared_from_this<TcpReceiver> {
 public:
  TcpReceiver(const TcpSettings& settings, const LinkOptions& options, std::shared_ptr<LinkOwner> owner);

  void Start() override {}
  void Hear(std::string_view note) override;
  void Move(Payload payload, Done done) override;
  void Abort(const absl::Status& cause) override;

 private:
  struct Stripe {
    std::shared_ptr<Connection> connection;
    std::string route;
    pb::TcpWelcome welcome;
    Slice slice{};
  };
  struct Receiving {
    Payload payload;
    Done done;
    std::vector<Slice> unseen;
    size_t unread;
  };

  // A `deadline` other than the latest gives up the routes that have not answered by then.
  void Dial(const std::vector<Reactor::Route>& routes, Time deadline) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Welcomed(const std::shared_ptr<Stripe>& stripe, const absl::Status& read);
  void ReadHeader(const std::shared_ptr<Stripe>& stripe);
  // A slice whose move has not been posted yet waits in its socket.
  void ReadBody(const std::shared_ptr<Stripe>& stripe);
  void Filled(uint64_t move);
  void Fail(const absl::Status& cause);

  const TcpSettings& settings_;
  const Reactor::Route session_;
  const Duration patience_;
  absl::Mutex mutex_;
  std::shared_ptr<LinkOwner> owner_ ABSL_GUARDED_BY(mutex_);  // Null once it is aborted.
  pb::TcpJoin join_ ABSL_GUARDED_BY(mutex_);
  bool may_retreat_ ABSL_GUARDED_BY(mutex_) = false;  // To the session's address.
  int dialing_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status unreached_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Stripe>> stripes_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Stripe>> parked_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Receiving> moves_ ABSL_GUARDED_BY(mutex_);
  uint64_t posted_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace weightsync::transport
