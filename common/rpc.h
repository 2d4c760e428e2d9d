#pragma once

#include <grpcpp/grpcpp.h>

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "common/clock.h"
#include "common/credentials.h"
#include "common/queue.h"
#include "common/thread.h"

namespace weightsync {

// Both ends of a connection get the same message limit, flow-control window and keepalive. With
// Credentials::OwnerOnly, use a Dialer.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const Credentials& credentials);
void ConfigureServer(grpc::ServerBuilder& builder);

// The channel to one agent, for credentials of any kind. Thread-safe.
class Dialer {
 public:
  Dialer(std::string address, const Credentials& credentials);

  // Ask at each call. gRPC would reconnect to whoever has taken the port, so the owner's channel has one
  // connection, and is replaced when that ends.
  absl::StatusOr<std::shared_ptr<grpc::Channel>> Channel();

 private:
  const std::string address_;
  const bool owner_only_;
  absl::Mutex mutex_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
  HostPort local_ ABSL_GUARDED_BY(mutex_);
  HostPort remote_ ABSL_GUARDED_BY(mutex_);
};

void SetDeadline(grpc::ClientContext& context, Time deadline);
Time DeadlineOf(const grpc::ServerContext& context);

grpc::Status ToGrpc(const absl::Status& status);
// The error names the agent at `address`.
absl::Status FromGrpc(const grpc::Status& status, const std::string& address);

// Carries a two-way stream until either direction ends, and closes `outbox`. `cancel` must end the
// stream's pending read. It fails only if it cannot start a thread, and the stream is then still open.
template <typename In, typename Out, typename Stream>
absl::Status Converse(Stream& stream, Queue<Out>& outbox, const std::function<void(In&&)>& handler,
                      const std::function<void()>& cancel) {
  const absl::StatusOr<std::jthread> writer = StartThread("a stream to another agent", [&] {
    while (const std::optional<Out> message = outbox.Pop()) {
      if (!stream.Write(*message)) break;
    }
    cancel();
  });
  for (In message; writer.ok() && stream.Read(&message); message = In()) handler(std::move(message));
  outbox.Close();
  return writer.status();
}

}  // namespace weightsync
