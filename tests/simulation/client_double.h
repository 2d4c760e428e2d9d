#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "tests/simulation/role_double.h"
#include "tests/simulation/socket_double.h"

namespace weightsync::simulation {

// Stands for the Python client of one rank: it joins, carries calls through, and joins again after it has
// lost its agent. conversations.txt holds it and the real client to the same behaviour.
class ClientDouble {
 public:
  struct Host {
    // Connects to the node's agent. Null if there is none.
    std::function<std::shared_ptr<SocketDouble>()> dial;
    // The client with this Join.token has been killed or superseded.
    std::function<void(uint64_t token)> on_end;
  };

  // `identity` has the sync, the replica, the rank and the world size.
  ClientDouble(Host host, pb::Join identity, RoleDouble& role);

  // It has been superseded or killed.
  bool ended() const { return ended_; }
  int connections() const { return connections_; }
  // In the last call, the agent was silent for longer than the client waits.
  bool gave_up() const { return gave_up_; }

  // A SERVE call lasts until `stop`.
  absl::StatusOr<pb::Report> Call(pb::Call call, Time stop = Time::max());
  // Joins if it never has, or if the agent has hung up. Call it every kRejoinEvery while the rank is idle.
  void Rejoin();
  static constexpr Duration kRejoinEvery = 500ms;
  // It may be called from another thread.
  void Kill();

 private:
  absl::Status Connect();
  // The next message. After an error, there is no connection.
  absl::StatusOr<pb::ToRank> Receive(Time deadline);
  absl::Status OnFailure(const pb::Failure& failure);
  // Returns once the agent has taken the call.
  absl::Status SendCall(const pb::Call& call);
  // Answers hooks and batches until the agent reports.
  absl::StatusOr<pb::Report> AwaitReport(Time stop);
  pb::Ack Handle(const pb::ToRank& request);

  const Host host_;
  RoleDouble& role_;
  pb::Join join_;
  pb::RankDigest digest_;
  bool ended_ = false;

  std::shared_ptr<SocketDouble> socket_;
  int connections_ = 0;
  // False after the client itself gave the connection up: then only its next call connects again.
  bool rejoin_when_idle_ = true;

  // Of the present call.
  bool gave_up_ = false;
  absl::Status raised_;  // By the user's code. Nothing more is run after that.
};

}  // namespace weightsync::simulation
