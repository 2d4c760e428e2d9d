#pragma once

#include <functional>
#include <string>

#include "agent/transport/transport.h"
#include "tests/simulation/network_double.h"

namespace weightsync::simulation {

class Agent;
class Cluster;

// Stands for an agent's AgentTransport, and for the PeerServer that answers it. It has no sessions or links.
class TransportDouble final : public transport::Transport {
 public:
  TransportDouble(Cluster& cluster, Agent& agent) : cluster_(cluster), agent_(agent) {}

  std::unique_ptr<transport::Network> Join(const std::shared_ptr<transport::SyncContext>&,
                                           transport::Network::NcclNote) override;
  absl::Status Attend(const std::string& address, Queue<pb::Event>& events,
                      const std::function<void(pb::Directive&&)>& handler, Interrupt& interrupt) override;

 private:
  Cluster& cluster_;
  Agent& agent_;
};

}  // namespace weightsync::simulation
