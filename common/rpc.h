#pragma once

#include <grpcpp/grpcpp.h>

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "common/clock.h"
#include "common/credentials.h"
#include "common/queue.h"

namespace weightsync {

// Both ends of a connection get the same message limit, flow-control window and keepalive.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const Credentials& credentials);
void ConfigureServer(grpc::ServerBuilder& builder);

void SetDeadline(grpc::ClientContext& context, Time deadline);
Time DeadlineOf(const grpc::ServerContext& context);

grpc::Status ToGrpc(const absl::Status& status);
// The error names the agent at `address`.
absl::Status FromGrpc(const grpc::Status& status, const std::string& address);

// Carries a two-way stream until either direction ends, and closes `outbox`. `cancel` must end the
// stream's pending read.
template <typename In, typename Out, typename Stream>
void Converse(Stream& stream, Queue<Out>& outbox, const std::function<void(In&&)>& handler,
              const std::function<void()>& cancel) {
  const std::jthread writer([&] {
    while (const std::optional<Out> message = outbox.Pop()) {
      if (!stream.Write(*message)) break;
    }
    cancel();
  });
  for (In message; stream.Read(&message); message = In()) handler(std::move(message));
  outbox.Close();
}

}  // namespace weightsync
