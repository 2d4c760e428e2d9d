#pragma once

#include <deque>
#include <vector>

#include "agent/transport/tcp/slice.h"
#include "agent/transport/tcp/tcp.h"
#include "tcp.pb.h"

namespace weightsync::transport {

// Writes slices to the connections that the receiver has joined to it.
class TcpSender final : public Link, public std::enable_shared_from_this<TcpSender> {
 public:
  TcpSender(const pb::TcpOffer& offer, std::shared_ptr<LinkOwner> owner)
      : offer_(offer.SerializeAsString()), owner_(std::move(owner)) {}

  void Start() override;
  void Hear(std::string_view note) override;
  void Move(Payload payload, Done done) override;
  void Abort(const absl::Status& cause) override;

  absl::Status Join(const std::shared_ptr<Connection>& connection);

 private:
  struct Sending {
    Payload payload;
    Done done;
    int64_t unwritten;  // Slices.
  };

  // The receiver has confirmed it.
  void Use(const std::shared_ptr<Connection>& connection);
  // Gives the queued slices to the idle connections.
  void Dispatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Written(const std::shared_ptr<Connection>& connection, Sending& sending);
  void Fail(const absl::Status& cause);

  const std::string offer_;
  absl::Mutex mutex_;
  std::shared_ptr<LinkOwner> owner_ ABSL_GUARDED_BY(mutex_);  // Null once it is aborted.
  std::vector<std::shared_ptr<Connection>> connections_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<Connection>> idle_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::pair<Slice, std::shared_ptr<Sending>>> queued_ ABSL_GUARDED_BY(mutex_);
  uint64_t moves_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace weightsync::transport
