#include "common/rpc.h"

#include <grpcpp/create_channel_posix.h>

#include "common/loopback.h"
#include "common/protocol.h"
#include "common/status.h"

namespace weightsync {
namespace {

constexpr std::pair<const char*, int> kArguments[] = {
    {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxPeerMessageBytes},
    // A fixed window bounds what a stream buffers outside the ledger; probing would let it grow.
    {GRPC_ARG_HTTP2_BDP_PROBE, 0},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
    // A host that has vanished closes no socket.
    {GRPC_ARG_KEEPALIVE_TIME_MS, 10'000},
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000},
};

constexpr char kHungUp[] =
    "it ended the handshake, as an agent with --tls-dir does to a peer that has no certificate, or one from "
    "another authority. Its log has the reason.";
// gRPC's words for a connection that could not be made, and what they mean here.
constexpr std::pair<const char*, const char*> kCauses[] = {
    {"Connection refused", "nothing listens there."},
    {"certificate verify failed",
     "its certificate has expired, or is from an authority that is not in ca.crt."},
    {"wrong version number", "it does not speak TLS. Start it with --tls-dir."},
    {"Socket closed", kHungUp},
    {"Connection reset", kHungUp},
    {"Broken pipe", kHungUp},
};

std::string Explained(const std::string& message) {
  for (const auto& [words, meaning] : kCauses) {
    if (message.starts_with("failed to connect") && message.find(words) != std::string::npos) return meaning;
  }
  // gRPC's server refuses a call so when it cannot start a thread for the next one.
  if (message == "Server Threadpool Exhausted")
    return "it cannot start a thread. Raise its limit on processes or memory.";
  return message;
}

grpc::ChannelArguments SharedArguments() {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kArguments) arguments.SetInt(name, value);
  return arguments;
}

}  // namespace

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const Credentials& credentials) {
  grpc::ChannelArguments arguments = SharedArguments();
  // Weights must not follow an http_proxy that was set for downloads.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1'000);
  // Agents are known by their identity, as their addresses change.
  if (credentials.secure()) arguments.SetSslTargetNameOverride(kAgentIdentity);
  // The scheme keeps an address from being read as another kind of target, such as "unix:".
  return grpc::CreateCustomChannel("dns:///" + HostPortOf(address), credentials.client(), arguments);
}

Dialer::Dialer(std::string address, const Credentials& credentials)
    : address_(std::move(address)),
      owner_only_(credentials.owner_only()),
      channel_(owner_only_ ? nullptr : OpenChannel(address_, credentials)) {}

absl::StatusOr<std::shared_ptr<grpc::Channel>> Dialer::Channel() {
  absl::MutexLock lock(&mutex_);
  if (!owner_only_ || (channel_ != nullptr && FindSocket(local_, remote_))) return channel_;
  channel_.reset();
  const absl::StatusOr<HostPort> address = HostPort::Parse(address_);
  absl::StatusOr<TcpConnection> connection = address.ok() ? ConnectToOwner(*address) : address.status();
  if (!connection.ok())
    return Unavailable("the agent at ", address_, " is unavailable: ", connection.status().message());
  local_ = connection->local;
  remote_ = connection->remote;
  channel_ =
      grpc::CreateCustomInsecureChannelFromFd(address_, connection->socket.release(), SharedArguments());
  return channel_;
}

void ConfigureServer(grpc::ServerBuilder& builder) {
  for (const auto& [name, value] : kArguments) builder.AddChannelArgument(name, value);
  // Otherwise a second agent could bind the same port and take half the connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
}

void SetDeadline(grpc::ClientContext& context, Time deadline) {
  if (deadline != Time::max())
    context.set_deadline(std::chrono::system_clock::now() + (deadline - Clock::now()));
}

Time DeadlineOf(const grpc::ServerContext& context) {
  if (context.deadline() == std::chrono::system_clock::time_point::max()) return Time::max();
  return Clock::now() + (context.deadline() - std::chrono::system_clock::now());
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

absl::Status FromGrpc(const grpc::Status& status, const std::string& address) {
  switch (status.error_code()) {
    case grpc::OK:
      return absl::OkStatus();
    case grpc::INVALID_ARGUMENT:
      return SpecError(status.error_message());
    case grpc::PERMISSION_DENIED:
      return Unavailable("the agent at ", address, " refuses: ", status.error_message());
    case grpc::DEADLINE_EXCEEDED:
      return Timeout("the agent at ", address, " did not answer within the timeout.");
    default:
      return Unavailable("the agent at ", address, " is unavailable: ", Explained(status.error_message()));
  }
}

}  // namespace weightsync
