#pragma once

#include <functional>
#include <string>

#include "agent/transport/transport.h"
#include "tests/simulation/network_double.h"

namespace weightsync::simulation {

class Agent;
class Cluster;

// Stands for gRPC: for an agent's GrpcTransport, and for the PeerServer that answers it. It has no NCCL.
class TransportDouble final : public transport::Transport {
 public:
  TransportDouble(Cluster& cluster, Agent& agent) : cluster_(cluster), agent_(agent) {}

  std::shared_ptr<transport::Remote> Dial(const std::string& address) override;
  absl::Status Attend(const std::string& address, Queue<pb::Event>& events,
                      const std::function<void(pb::Directive&&)>& handler, Interrupt& interrupt) override;

 private:
  Cluster& cluster_;
  Agent& agent_;
};

}  // namespace weightsync::simulation
