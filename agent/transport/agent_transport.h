#pragma once

#include "agent/transport/chooser.h"
#include "agent/transport/sender_session.h"
#include "agent/transport/tcp/tcp.h"

namespace weightsync::transport {

// The real transport: gRPC to coordinators, and sessions with every back end for pieces. It outlives its
// networks and listeners.
class AgentTransport final : public Transport {
 public:
  struct Options {
    Credentials credentials;
    int threads = 1;
    // See TcpSettings.
    std::vector<Interface> interfaces;
    int tcp_connections = 4;
  };

  static absl::StatusOr<std::unique_ptr<AgentTransport>> Start(const Options& options);

  std::unique_ptr<Network> Join(const std::shared_ptr<SyncContext>& sync, Network::NcclNote note) override;
  absl::Status Attend(const std::string& address, Queue<pb::Event>& events,
                      const std::function<void(pb::Directive&&)>& handler, Interrupt& interrupt) override;

  // What a Chooser needs. It gives the context its back ends.
  ChooserContext Equip(const std::shared_ptr<SyncContext>& sync, Network::NcclNote note);
  // Serves sessions at `address`, and TCP links there and on the same port of each interface. `other` gets
  // the connections to `address` that are neither. Once the result is destroyed, no service is in use.
  absl::StatusOr<std::unique_ptr<Endpoint>> Listen(const HostPort& address, FindService find,
                                                   std::function<void(Descriptor)> other);
  // Closes every connection, and makes no more.
  void Stop() { reactor_->Stop(); }

 private:
  explicit AgentTransport(const Options& options);

  const Credentials credentials_;
  TcpLinks tcp_;
  std::unique_ptr<Reactor> reactor_;  // Last, as its threads use the rest.
};

}  // namespace weightsync::transport
