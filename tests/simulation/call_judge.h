#pragma once

#include <functional>

#include "tests/simulation/client_double.h"
#include "tests/simulation/observations.h"

namespace weightsync::simulation {

// Makes one rank's calls, and checks what must hold for a trainer's and an engine's alike.
class CallJudge {
 public:
  // `frozen_until` tells when the last freeze of the rank or of its agent ends.
  CallJudge(Observations& observed, ClientDouble& client, std::function<Time()> frozen_until)
      : observed_(observed), client_(client), frozen_until_(std::move(frozen_until)) {}

  Observations& observed() const { return observed_; }
  const ClientDouble& client() const { return client_; }
  // The last version that the rank published or took, and when that call began.
  uint64_t version() const { return version_; }
  Time version_asked() const { return version_asked_; }
  // Whether the trainer's nodes keep all of each version, and only engines have had faults. A replica's
  // fault may then delay nobody else.
  bool FaultsAreIsolated() const;

  // A SERVE call lasts until `stop`.
  absl::StatusOr<pb::Report> Call(const pb::Call& call, Time stop = Time::max());
  // Checks the report of a publish or an update that began at `start`, and takes its version.
  void Accept(const pb::Report& report, Time start);

 private:
  Observations& observed_;
  ClientDouble& client_;
  const std::function<Time()> frozen_until_;
  uint64_t version_ = 0;
  Time version_asked_;
};

pb::Call CallOf(pb::Call::Kind kind, uint64_t version = 0);

}  // namespace weightsync::simulation
