#include "agent/transport/net/handshake.h"

#include <netinet/tcp.h>

#include <array>

#include "common/log.h"
#include "common/loopback.h"
#include "common/status.h"

namespace weightsync::transport {
namespace {

using Preamble = std::array<char, 6>;
using Endpoints = std::deque<asio::ip::tcp::endpoint>;

// A host that has vanished closes no socket. These find it out in 40 seconds.
constexpr int kKeepaliveSeconds = 10;
constexpr int kKeepaliveProbes = 3;
// A connection then takes a slice only when it is about to send it, so a faster one takes more.
constexpr int kMostUnsentBytes = 256 << 10;

Preamble PreambleFor(bool tls, Purpose purpose) {
  return {'W', 'S', 'Y', 'B', static_cast<char>(tls), static_cast<char>(purpose)};
}

void SetOption(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof(value));
}

absl::StatusOr<std::unique_ptr<Socket>> Prepare(int socket, Purpose purpose, bool caller, Trust& trust) {
  SetOption(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveSeconds);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPINTVL, kKeepaliveSeconds);
  SetOption(socket, IPPROTO_TCP, TCP_KEEPCNT, kKeepaliveProbes);
  if (purpose == Purpose::kData) {
    SetOption(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kMostUnsentBytes);
  } else {  // Data may rightly wait longer than this for a slow reader.
    SetOption(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, (1 + kKeepaliveProbes) * kKeepaliveSeconds * 1000);
  }
  if (!trust.credentials.secure()) return PlainSocket(socket);
  return trust.tls.Wrap(socket, caller, purpose == Purpose::kData);
}

// The caller's side.
struct Call {
  void Resolve(Loop& loop) const {
    asio::error_code not_numeric;
    const asio::ip::address numeric = asio::ip::make_address(route.to.host, not_numeric);
    if (!not_numeric) return Connect({{numeric, static_cast<uint16_t>(route.to.port)}}, 0);
    const auto resolver = std::make_shared<asio::ip::tcp::resolver>(loop.context());
    const auto resolved = [call = *this, resolver](const asio::error_code& error, const auto& found) {
      if (error)
        return call.connection->Shut(Unavailable("its name does not resolve: ", error.message(), "."));
      call.Connect({found.begin(), found.end()}, 0);
    };
    try {
      resolver->async_resolve(route.to.host, std::to_string(route.to.port), resolved);
    } catch (const std::system_error& error) {
      connection->Shut(
          Unavailable("the agent cannot start a thread to resolve its name: ", error.what(), "."));
    }
  }

  // Tries each in turn. `error` is that of the last.
  void Connect(Endpoints ends, int error) const {
    if (ends.empty()) return connection->Shut(SocketError(error));
    const asio::ip::tcp::endpoint end = ends.front();
    ends.pop_front();
    Descriptor opened(socket(end.protocol().family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!opened.valid() || !Bind(opened.get()) ||
        (connect(opened.get(), end.data(), end.size()) != 0 && errno != EINPROGRESS))
      return Connect(std::move(ends), errno);
    if (connection->Attach(std::move(opened))) AwaitConnected(ends);
  }

  void AwaitConnected(const Endpoints& others) const {
    connection->Await(Progress::Awaits::kWritable, [call = *this, others] {
      int failure = 0;
      socklen_t size = sizeof(failure);
      getsockopt(call.connection->descriptor(), SOL_SOCKET, SO_ERROR, &failure, &size);
      if (failure != 0) return call.Connect(others, failure);
      // A wait may end early, by an event that was meant for a socket which has since been closed.
      const bool connected = AddressOf(call.connection->descriptor(), getpeername).port != 0;
      connected ? call.Greet() : call.AwaitConnected(others);
    });
  }

  bool Bind(int socket) const {
    // Without it, interfaces that share a subnet would all send by the first. Old kernels keep it for root.
    if (!route.interface.empty())
      setsockopt(socket, SOL_SOCKET, SO_BINDTODEVICE, route.interface.data(), route.interface.size());
    if (route.from.empty()) return true;
    const asio::ip::tcp::endpoint from(asio::ip::make_address(route.from), 0);
    return bind(socket, from.data(), from.size()) == 0;
  }

  void Greet() const {
    const Preamble preamble = PreambleFor(trust.credentials.secure(), purpose);
    absl::StatusOr<std::unique_ptr<Socket>> socket =
        Prepare(connection->descriptor(), purpose, /*caller=*/true, trust);
    if (!socket.ok()) return connection->Shut(socket.status());
    if (send(connection->descriptor(), preamble.data(), preamble.size(), MSG_NOSIGNAL) !=
        std::ssize(preamble))
      return connection->Shut(SocketError(errno));
    connection->Secure(*std::move(socket), [connection = connection](const absl::Status& agent) {
      if (absl::IsPermissionDenied(agent))
        connection->Shut(Unavailable("its certificate is not an agent's."));
    });
  }

  std::shared_ptr<LoopConnection> connection;
  Reactor::Route route;
  Purpose purpose;
  Trust& trust;
};

// The callee's side.
struct Answer {
  void Sniff() const {
    char first = 0;
    const ssize_t got = recv(connection->descriptor(), &first, 1, MSG_PEEK);
    if (got < 0 && errno == EAGAIN)
      return connection->Await(Progress::Awaits::kReadable, [answer = *this] { answer.Sniff(); });
    if (got == 1 && first == PreambleFor(false, Purpose::kData).front()) return ReadPreamble({}, 0);
    if (got != 1 || acceptors.other == nullptr) return connection->Shut(absl::CancelledError());
    SetOption(connection->descriptor(), IPPROTO_TCP, TCP_NODELAY, 1);
    acceptors.other(connection->Detach());
  }

  void ReadPreamble(Preamble preamble, size_t have) const {
    const absl::StatusOr<Progress> read =
        PlainSocket(connection->descriptor())
            ->Read(std::as_writable_bytes(std::span(preamble)).subspan(have));
    if (!read.ok()) return connection->Shut(read.status());
    if (have += read->bytes; have < preamble.size())
      return connection->Await(read->awaits, [=, answer = *this] { answer.ReadPreamble(preamble, have); });
    const Purpose purpose =
        preamble.back() == static_cast<char>(Purpose::kData) ? Purpose::kData : Purpose::kQueries;
    if (preamble != PreambleFor(trust.credentials.secure(), purpose)) {
      const bool of_agent = preamble == PreambleFor(!trust.credentials.secure(), purpose);
      LogRefusal(of_agent ? "only one of the two agents has --tls-dir." : "it is not an agent's.");
      return connection->Shut(absl::CancelledError());
    }
    absl::StatusOr<std::unique_ptr<Socket>> socket =
        Prepare(connection->descriptor(), purpose, /*caller=*/false, trust);
    if (!socket.ok()) return connection->Shut(socket.status());
    connection->Secure(*std::move(socket), [answer = *this, purpose](const absl::Status& agent) {
      if (!agent.ok() && !absl::IsPermissionDenied(agent)) return answer.LogRefusal(agent.message());
      answer.acceptors.transfer(answer.connection, purpose, agent.ok() ? answer.RequireOwnUser() : agent);
    });
  }

  void LogRefusal(absl::string_view cause) const {
    LogSparingly(
        Level::kWarning, "refused a connection for weights",
        {{"from", AddressOf(connection->descriptor(), getpeername).host}, {"cause", std::string(cause)}});
  }

  absl::Status RequireOwnUser() const {
    if (!trust.credentials.owner_only()) return absl::OkStatus();
    return RequireOwner(AddressOf(connection->descriptor(), getpeername), connection->local(),
                        "read weights");
  }

  std::shared_ptr<LoopConnection> connection;
  Reactor::Acceptors acceptors;
  Trust& trust;
};

}  // namespace

void BeginCall(const std::shared_ptr<LoopConnection>& connection, Loop& loop, const Reactor::Route& route,
               Purpose purpose, Trust& trust) {
  const Call call{connection, route, purpose, trust};
  if (!trust.credentials.owner_only()) return call.Resolve(loop);
  absl::StatusOr<TcpConnection> made = ConnectToOwner(route.to);
  if (!made.ok()) return connection->Shut(made.status());
  if (connection->Attach(std::move(made->socket))) call.Greet();
}

void AnswerCall(const std::shared_ptr<LoopConnection>& connection, Descriptor socket,
                const Reactor::Acceptors& acceptors, Trust& trust) {
  if (connection->Attach(std::move(socket))) Answer{connection, acceptors, trust}.Sniff();
}

}  // namespace weightsync::transport
