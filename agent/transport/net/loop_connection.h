#pragma once

#include <asio/posix/stream_descriptor.hpp>
#include <asio/steady_timer.hpp>
#include <deque>
#include <optional>

#include "agent/transport/net/loop.h"
#include "agent/transport/net/socket.h"
#include "common/descriptor.h"

namespace weightsync::transport {

// A Connection on one loop. Reads and writes queue up until Secure has succeeded. The methods that are not
// Connection's are for the loop's thread.
class LoopConnection final : public Connection,
                             public Loop::Member,
                             public std::enable_shared_from_this<LoopConnection> {
 public:
  explicit LoopConnection(std::shared_ptr<Loop> loop) : loop_(std::move(loop)) {}

  void Write(std::string head, std::span<const std::byte> body, Done done) override;
  void Read(std::span<std::byte> into, Done done) override;
  void Post(std::function<void()> task) override { loop_->Post(std::move(task)); }
  void Close(const absl::Status& cause) override;
  void CloseAt(Time deadline, const absl::Status& cause) override;
  HostPort local() const override;

  void Shut(const absl::Status& cause) override;
  // Takes the place of any socket that it had. False if it has been shut.
  bool Attach(Descriptor socket);
  Descriptor Detach();
  int descriptor() { return descriptor_.native_handle(); }
  // `next` does not run if the connection is shut first.
  void Await(Progress::Awaits event, std::function<void()> next);
  // Runs the handshake, and tells `next` how it went. kPermissionDenied means that it has succeeded, and that
  // the other end is not an agent. Any other failure shuts the connection.
  void Secure(std::unique_ptr<Socket> socket, const Done& next);

 private:
  struct Writing {
    std::string head;
    std::span<const std::byte> body;
    Done done;
    size_t written = 0;
  };
  struct Reading {
    std::span<std::byte> rest;
    Done done;
  };

  void Handshake(const Done& next);
  void PumpWrites();
  void PumpRead();

  const std::shared_ptr<Loop> loop_;
  asio::posix::stream_descriptor descriptor_{loop_->context()};
  asio::steady_timer timer_{loop_->context()};
  std::unique_ptr<Socket> socket_;
  bool ready_ = false;
  absl::Status status_;
  std::deque<Writing> writes_;
  std::optional<Reading> read_;
  mutable absl::Mutex mutex_;
  HostPort local_ ABSL_GUARDED_BY(mutex_);
};

// One end of a socket, by getsockname or getpeername. An IPv4 address on an IPv6 socket is given as IPv4.
HostPort AddressOf(int descriptor, decltype(getsockname)* ask);

}  // namespace weightsync::transport
