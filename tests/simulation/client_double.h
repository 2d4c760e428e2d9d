#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/simulation/cluster.h"
#include "tests/simulation/model.h"

namespace weightsync::simulation {

// Stands for the Python client of one rank, and holds that rank's weights. It follows member.py and
// duties.py, for a plain model with no adapter. Its lists go through the real parser and the CPU's executor.
class ClientDouble {
 public:
  // What came of one call.
  struct Result {
    absl::StatusOr<pb::Report> report = absl::UnknownError("it has not ended.");
    // The agent was silent for longer than the client waits.
    bool gave_up = false;
    // The agent or the client was frozen at some time in it.
    bool frozen = false;
    int writes = 0;
    int most_patches = 0;  // Of one region.
  };

  // A trainer's `replica` is empty.
  ClientDouble(Cluster& cluster, Process& process, int node, const std::string& replica, Sharding sharding);

  const Sharding& sharding() const { return sharding_; }
  Weights& weights() { return weights_; }
  bool trainer() const { return join_.role() == pb::Join::TRAINER; }
  // It has been superseded or killed.
  bool ended() const { return ended_; }
  bool torn() const { return torn_; }
  bool offloaded() const { return offloaded_; }
  int connections() const { return connections_; }

  // A SERVE call lasts until `stop`.
  Result Call(pb::Call call, Time stop = Time::max());
  // Call it now and then while the rank is idle.
  void Rejoin();
  // Changes a trainer's weights, and marks the changes for the AdamW detector.
  void Train(const Weights& next);

  // These two come from another thread.
  void Kill();
  void RaiseInNextWrite() { raises_ = true; }

 private:
  absl::Status Connect();
  // The next message, or why there is none. The connection ends with an error.
  absl::StatusOr<pb::ToRank> Receive(Time deadline);
  absl::Status Noted(const pb::Failure& failure);
  absl::Status Offer(const pb::Call& call);
  absl::StatusOr<pb::Report> Finish(Time stop);
  void NoteSuccess(const pb::Call& call, const pb::Report& report);

  // client_duties_double.cc
  pb::Ack Obey(const pb::ToRank& message);
  void RunHook(const pb::Hook& hook, pb::Ack& ack);
  void RunList(const pb::Batch& batch);
  void NoteWrite(executor::Task& task);

  Cluster& cluster_;
  Process& process_;
  const int node_;
  const Sharding sharding_;
  pb::Join join_;
  Weights weights_;
  bool ended_ = false;
  bool raises_ = false;

  // Of the connection.
  std::shared_ptr<SocketDouble> socket_;
  const Process* agent_ = nullptr;
  int connections_ = 0;

  // A trainer's.
  Weights marks_;
  uint64_t marked_since_ = 0;

  // An engine's.
  bool fresh_ = true;
  bool torn_ = false;
  bool overwritten_ = false;
  bool offloaded_ = false;
  std::string doubt_;
  pb::Receipt receipt_;

  // Of the call.
  Result result_;
  std::map<const std::byte*, int> patches_;  // By box.
  bool raised_ = false;
};

}  // namespace weightsync::simulation
