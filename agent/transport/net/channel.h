#pragma once

// Messages on a connection. Each is its length in four bytes, and then its protobuf.

#include <google/protobuf/message_lite.h>

#include "absl/status/statusor.h"
#include "agent/transport/net/connection.h"

namespace weightsync::transport {

void SendMessage(Connection& connection, const google::protobuf::MessageLite& message,
                 Connection::Done done = nullptr);

// Reads into `message`, which `done` must keep alive. One that is malformed, or longer than `limit`, closes
// the connection.
void ReadMessage(const std::shared_ptr<Connection>& connection, int64_t limit,
                 google::protobuf::MessageLite& message, Connection::Done done);

}  // namespace weightsync::transport
