#pragma once

#include "tests/simulation/chronicle.h"
#include "tests/simulation/client_double.h"

namespace weightsync::simulation {

// Makes one rank's calls, and holds their results to the invariants, as its user would see them.
class CallJudge {
 public:
  CallJudge(Chronicle& chronicle, ClientDouble& client)
      : chronicle_(chronicle), client_(client), whole_(client.weights()) {}

  // The version of its last call that succeeded, and when that began.
  uint64_t version() const { return version_; }
  Time version_asked() const { return version_asked_; }

  void Publish(int64_t step);
  void Wait();
  void Serve(Duration duration);
  // `spared` is read at the end: no fault has touched the replica.
  void Update(uint64_t least, const bool& spared);
  void Offload();
  // Changes an element behind the agent's back.
  void Damage();

 private:
  ClientDouble::Result Call(const pb::Call& call, Time stop = Time::max());
  void CheckUpdate(const ClientDouble::Result& result);
  void RequireCommitted(const pb::Report& report) const;
  // Whether the trainer's nodes keep each version, and only engines have had faults.
  bool Insulated() const;

  Chronicle& chronicle_;
  ClientDouble& client_;
  uint64_t version_ = 0;
  Time version_asked_;
  int connections_ = 0;           // When it last took a version.
  std::optional<Weights> whole_;  // What the engine should hold if there is no version, if that is known.
};

}  // namespace weightsync::simulation
