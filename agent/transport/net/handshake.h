#pragma once

// How a transfer connection begins. The caller sends a preamble in the clear, by which the callee tells it
// from gRPC's on the same port. TLS follows, if the agents have it.

#include <asio/ip/tcp.hpp>

#include "agent/transport/net/loop_connection.h"
#include "agent/transport/net/reactor.h"
#include "agent/transport/net/tls.h"

namespace weightsync::transport {

// How one agent proves itself, and checks others.
struct Trust {
  explicit Trust(const Credentials& credentials) : credentials(credentials), tls(credentials.folder()) {}

  const Credentials credentials;
  Tls tls;
};

// Both run on the connection's loop, and shut the connection if they fail.
void BeginCall(const std::shared_ptr<LoopConnection>& connection, Loop& loop, const Reactor::Route& route,
               Purpose purpose, Trust& trust);
void AnswerCall(const std::shared_ptr<LoopConnection>& connection, Descriptor socket,
                const Reactor::Acceptors& acceptors, Trust& trust);

}  // namespace weightsync::transport
