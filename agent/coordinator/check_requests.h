#pragma once

#include <list>

#include "agent/coordinator/replica.h"

namespace weightsync::coordinator {

// The calls of `weightsync check` that wait for their audits.
class CheckRequests {
 public:
  CheckRequests(Replicas& replicas, const Post& post) : replicas_(replicas), post_(post) {}

  void Open(ConnectionId connection, const pb::Event& event, const Spec& spec, Time now);
  // Call it before any replica is erased.
  void Advance(Time now);

 private:
  struct Request {
    ConnectionId connection;
    pb::Directive answer;  // A result is "pending" until its replica's audit has ended.
    Time deadline;
  };

  Replicas& replicas_;
  const Post& post_;
  std::list<Request> open_;
};

}  // namespace weightsync::coordinator
