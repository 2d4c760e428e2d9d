#pragma once

#include <functional>
#include <memory>
#include <string>

#include "agent/transport/net/connection.h"
#include "common/credentials.h"
#include "common/descriptor.h"

namespace weightsync::transport {

// A fixed number of threads that serve all of an agent's transfer connections. Destroying it closes them.
// Thread-safe.
class Reactor {
 public:
  struct Route {
    HostPort to;
    // The local address and interface. The routing table chooses those that are empty.
    std::string from;
    std::string interface;
  };
  // What becomes of a listener's connections. Neither may wait.
  struct Acceptors {
    // The status says whether the caller may read weights. The connection closes unless CloseAt is soon
    // called.
    std::function<void(std::shared_ptr<Connection>, Purpose, const absl::Status&)> transfer;
    // Takes those that are not transfer connections, with none of their bytes read. It may be null.
    std::function<void(Descriptor)> other;
  };

  static absl::StatusOr<std::unique_ptr<Reactor>> Start(int threads, const Credentials& credentials);
  virtual ~Reactor() = default;

  // Closes every connection, and ends the threads. From then on no callback runs.
  virtual void Stop() = 0;
  // Returns at once. Reads and writes wait for the connection, or fail with it.
  virtual std::shared_ptr<Connection> Dial(Route route, Purpose purpose) = 0;
  // Once the result is destroyed, no acceptor runs. That must come before the reactor's end.
  virtual absl::StatusOr<std::unique_ptr<Endpoint>> Listen(HostPort address, Acceptors acceptors) = 0;
};

}  // namespace weightsync::transport
