#pragma once

#include <memory>
#include <utility>

#include "agent/transport/net/connection.h"

namespace weightsync::transport {

// A reactor that has stopped drops callbacks. This one then runs with a failure, on the thread that drops it,
// which may be the caller's. A session needs that, as it and its link hold each other until it aborts the
// link.
inline Connection::Done AlwaysRun(Connection::Done done) {
  const std::shared_ptr<Connection::Done> pending(
      new Connection::Done(std::move(done)), [](Connection::Done* left) {
        if (*left != nullptr) (*left)(absl::CancelledError("the agent is shutting down."));
        delete left;
      });
  return [pending](const absl::Status& status) { std::exchange(*pending, nullptr)(status); };
}

}  // namespace weightsync::transport
